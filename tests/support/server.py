"""A real `loraplex serve` process on a free loopback port."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forked import Forked

ROOT = Path(__file__).parents[2]
# Several servers share one GPU, so none may size itself by the memory that is free.
SMALL_BUDGETS = {
    "--kv-cache-memory": "256MiB",
    "--adapter-memory": "64MiB",
    "--max-num-batched-tokens": 512,
}


def switched_flags(flags, variables):
    """The flags that TEST_DEVICE=cuda and TEST_MODEL_IMPL=transformers add to a native server.

    A test's own flag or variable wins.
    """
    given = [str(flag) for flag in flags]
    if "trtllm" in given:
        return []
    defaults = {}
    if variables.get("TEST_DEVICE") == "cuda" and "--device" not in given:
        defaults |= {"--device": "cuda", **SMALL_BUDGETS}
    if decoder := variables.get("TEST_MODEL_IMPL"):
        defaults["--model-impl"] = decoder
    words = []
    for flag, value in defaults.items():
        variable = "LORAPLEX_" + flag[2:].replace("-", "_").upper()
        if flag not in given and variable not in variables:
            words += [flag, value]
    return words


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """Serves `model` as `base`, in float32 on the CPU unless flags or switches say otherwise.

    With `env` or `fresh` it runs in a new interpreter, which takes longer than a fork.
    """

    def __init__(self, model, *flags, api_key=None, env=None, port=None, fresh=False):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        words = ["serve", model, "--port", self.port]
        dtype = "float16" if "trtllm" in flags else "float32"  # Its LoRA kernel needs 16 bits.
        words += ["--served-model-name", "base", "--device", "cpu", "--dtype", dtype]
        variables = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
        words += switched_flags(flags, variables)
        words += ["--drain-delay", 0, *(["--api-key", api_key] if api_key else []), *flags]
        arguments = [str(word) for word in words]
        with self._log.open("wb") as log:
            if env is None and not fresh:
                self.process = Forked(arguments, ROOT, variables, self._log)
            else:
                command = [sys.executable, "-m", "app", *arguments]
                self.process = subprocess.Popen(
                    command, cwd=ROOT, env=variables, stdout=log, stderr=log
                )
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=api_key or "none", max_retries=0
        )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_ready(self, timeout=300):
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if self.http.get("/health").status_code == 200:
                    return self
            except httpx.TransportError:
                pass
            time.sleep(0.1)
        log = self.log
        self.stop()
        raise AssertionError(f"the server did not become ready:\n{log}")

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def stop(self):
        self.http.close()
        self.openai.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._folder.cleanup()

    def __enter__(self):
        return self.wait_ready()

    def __exit__(self, *_):
        self.stop()


def eventually(condition, timeout=30):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value
