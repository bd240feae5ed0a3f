"""The documented command, on a local Ray cluster with two replicas. test_ray.py runs this."""

import os
import secrets
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from adapters.errors import LoraplexError
from app.api import limits
from tests.deploy.programs import answers, find, running
from tests.support.oracle import Oracle
from tests.support.server import ROOT, eventually, free_port

pytestmark = pytest.mark.external

INSTALL = "pip install '.[ray]'"
KEY = "ray-test-key"
REPLICA = "x-loraplex-replica"


@pytest.fixture(scope="module")
def cluster(tiny_model, tiny_adapters):
    ray, serve = find("ray", INSTALL), find("serve", INSTALL)
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    assert up == ["lo"], "run test_ray.py, which gives the cluster a network of its own"
    # Not tmp_path: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file Ray asks cloud metadata services where it runs, even with usage off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        port, http_port = free_port(), free_port()
        env = os.environ | {
            "HOME": home,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",  # or `ray start` reports that reports are off
            "RAY_worker_niceness": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback only
            "LORAPLEX_API_KEY": KEY,
        }
        head = [ray, "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}"]
        head += ["--disable-usage-stats", "--include-dashboard=false", f"--temp-dir={home}"]
        head += ["--num-cpus=2", "--num-gpus=0", f"--object-store-memory={2**28}"]
        head += ["--dashboard-agent-listen-port=0"]
        application = ["app.ray_serve:build", f"model={tiny_model}", f"adapters={tiny_adapters}"]
        application += ["served-model-name=base", "device=cpu", "dtype=float32"]
        application += ["replicas=2", "cpus=1"]
        with running(*head, env=env, cwd=home) as process:
            started = Path(home, "ray_current_cluster")
            eventually(lambda: started.exists() or process.poll() is not None, timeout=180)
            assert process.poll() is None, "`ray start` has exited"
            for command in (
                ["start", "--http-host=127.0.0.1", f"--http-port={http_port}"],
                ["run", "--non-blocking", *application],
            ):
                subprocess.run([serve, *command], env=env, cwd=home, check=True, timeout=400)
            url = f"http://127.0.0.1:{http_port}"
            eventually(lambda: answers(f"{url}/health"))
            yield url, psutil.Process(process.pid)


@pytest.fixture(scope="module")
def http(cluster):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=cluster[0], headers=headers, timeout=120) as client:
        yield client


def complete(http, model, **fields):
    body = {"model": model, "prompt": "the fox", "max_tokens": 4, **fields}
    return http.post("/v1/completions", json=body)


def total(http, sample):
    """Of the lines of /metrics that hold this text, over both replicas."""
    pages = {}

    def both():
        response = http.get("/metrics")
        pages[response.headers[REPLICA]] = response.text
        return len(pages) == 2

    eventually(both)
    lines = [line for page in pages.values() for line in page.splitlines() if line[0] != "#"]
    return sum(float(line.split()[-1]) for line in lines if sample in line)


def test_each_adapter_stays_on_one_replica_and_both_replicas_get_some(http):
    homes = set()
    for name in ("red", "green", "blue"):
        home = complete(http, name).raise_for_status().headers[REPLICA]
        # Ray's routers hear of a claim a moment later, and asking sooner could make a second one.
        time.sleep(2)
        answers = [complete(http, model) for model in (name, f"base:{name}") * 6]
        answers += [complete(http, "base", lora=name)]
        assert {answer.raise_for_status().headers[REPLICA] for answer in answers} == {home}
        homes.add(home)
    assert len(homes) == 2


def test_the_sdk_gets_pefts_answer_plain_and_streamed(cluster, tiny_model, tiny_adapters):
    prompt = [40, 50, 60]
    expected = Oracle(tiny_model, tiny_adapters / "green").greedy(prompt, 12)
    assert expected != Oracle(tiny_model).greedy(prompt, 12)
    options = {"model": "green", "prompt": prompt, "max_tokens": 12, "temperature": 0}
    options["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    with openai.OpenAI(base_url=f"{cluster[0]}/v1", api_key=KEY, max_retries=0) as client:
        [choice] = client.completions.create(**options).choices
        assert choice.token_ids == expected
        chunks = client.completions.create(**options, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
        assert {model.id for model in client.models.list()} == {"base", "red", "green", "blue"}


def test_errors_and_request_ids_pass_through(cluster, http):
    assert complete(http, "purple").json()["error"]["code"] == "model_not_found"
    assert http.post("/v1/completions", content="[" * 100_000).status_code == 400
    assert http.post("/v1/completions", content=" " * (limits.BODY_BYTES + 1)).status_code == 413
    assert httpx.get(f"{cluster[0]}/v1/models").status_code == 401
    assert http.get("/v1/models", headers={"X-Request-Id": "a1"}).headers["x-request-id"] == "a1"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_request(http, stream):
    before = total(http, 'outcome="cancelled"')
    body = {"model": "red", "prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 64}
    if stream:
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            assert next(response.iter_lines()).startswith("data: ")
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=body, timeout=1)
    eventually(lambda: total(http, 'outcome="cancelled"') == before + 1)
    eventually(lambda: total(http, "loraplex_requests_running") == 0)


def test_ray_replaces_a_replica_whose_engine_has_died(cluster, http):
    def replica_names():
        time.sleep(1)  # leave the CPU to the replica that is starting
        return {http.get("/health").headers.get(REPLICA) for _ in range(8)} - {None}

    before = eventually(lambda: len(names := replica_names()) == 2 and names)
    family = cluster[1].children(recursive=True)
    next(p for p in family if "engines.native.process.worker" in " ".join(p.cmdline())).kill()
    eventually(lambda: replica_names() - before, timeout=300)
    for name in ("red", "green", "blue"):
        assert complete(http, name).status_code == 200


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"replicas": "0"}, "replicas"),
        ({"port": "1"}, "serve start"),
        ({"upload-dir": "uploads"}, "loraplex serve --upload-dir"),
        ({"max_lora": "1"}, "max-lora"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, reason):
    from app.ray_serve import build

    with pytest.raises(LoraplexError, match=reason):
        build({"model": "any", **arguments})
