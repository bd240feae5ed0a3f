"""Ways to poke a real server: its commands, its engine process, and requests held in flight."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import ROOT

API_KEY = "user-key-4f9a"
SECOND_KEY = "second key, 90b2"
ADMIN_KEY = "admin-key-77c1"


def loraplex(*words, env=None):
    command = [sys.executable, "-m", "app", *map(str, words)]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)


def body(model="base", max_tokens=4, **fields):
    return {"model": model, "prompt": "the", "max_tokens": max_tokens, "ignore_eos": True} | fields


def complete(server, *args, headers=None, **fields):
    return server.http.post("/v1/completions", json=body(*args, **fields), headers=headers)


def stream(server, *args, **fields):
    return server.http.stream("POST", "/v1/completions", json=body(*args, stream=True, **fields))


def events(lines):
    """The rest of a stream, parsed. The closing `[DONE]` stays text."""
    data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def engine_process(server):
    children = psutil.Process(server.process.pid).children()
    (engine,) = [child for child in children if "engines.native.process.worker" in child.cmdline()]
    return engine


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def engine_paused(server):
    """Requests stay exactly where they are, so that a test need not race them."""
    engine = engine_process(server)
    engine.suspend()
    try:
        yield engine
    finally:
        if not is_gone(engine):
            engine.resume()


def samples(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def adapters_waited_for(server):
    (info,) = samples(server, "vllm:lora_requests_info")
    return info.labels["waiting_lora_adapters"]


def is_idle(server):
    gauges = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
    return not any(server.metric(f"loraplex_{name}") for name in gauges)
