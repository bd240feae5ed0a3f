import socket

import httpx
import pytest

from engines.checkpoint import resolve_checkpoint
from engines.protocol import StartupError
from tests.app.support import complete, loraplex
from tests.support.server import Server, eventually


def assert_one_error_line(result, *words):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert " ERROR " in line
    assert all(word in line for word in words), line


def test_a_port_in_use_is_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        result = loraplex("serve", tiny_model, "--port", holder.getsockname()[1])
    assert_one_error_line(result, "in use", "--port")


def test_a_missing_model_is_one_line(tmp_path):
    assert_one_error_line(loraplex("serve", tmp_path / "gone", "--port", 0), "does not exist")
    offline = {"HF_HUB_OFFLINE": "1"}
    assert_one_error_line(loraplex("serve", "no/model", "--port", 0, env=offline), "no/model")


def test_too_little_memory_is_one_line(tiny_model):
    flags = ["--port", 0, "--device", "cpu", "--kv-cache-memory", "100TiB"]
    assert_one_error_line(loraplex("serve", tiny_model, *flags), "--kv-cache-memory")


def test_an_adapter_given_as_the_model_is_told_apart(tiny_adapters):
    with pytest.raises(StartupError, match="--adapter NAME="):
        resolve_checkpoint(str(tiny_adapters / "red"))


def test_while_starting_it_is_alive_but_not_ready_and_sigterm_ends_it_cleanly(tiny_model):
    def health():
        try:
            return server.http.get("/health")
        except httpx.ConnectError:
            return None

    server = Server(tiny_model, fresh=True)
    try:
        first = eventually(health, 120)
        assert (first.status_code, first.json()) == (503, {"status": "starting"})
        assert server.http.get("/health/live").status_code == 200
        for refused in complete(server), server.http.get("/metrics"):
            assert refused.status_code == 503
            assert refused.json()["error"]["code"] == "server_starting"
        server.process.terminate()
        assert server.process.wait(60) == 0, server.log
        assert "Traceback" not in server.log
    finally:
        server.stop()
