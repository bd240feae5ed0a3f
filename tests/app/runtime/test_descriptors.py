"""A real server whose limit on open files is far below the connections that it gets."""

import json
import resource
import socket
from contextlib import ExitStack

import httpx
import pytest

from app.runtime.acceptor import raise_file_limit
from tests.app.api.client import COMPLETIONS, refusal
from tests.app.support import body, engine_paused
from tests.support.server import Server, eventually

FILES = 128
pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


@pytest.fixture(scope="module")
def cramped(tiny_model, tiny_adapters):
    with Server(tiny_model, "--adapters", tiny_adapters) as running:
        resource.prlimit(running.process.pid, resource.RLIMIT_NOFILE, (FILES, FILES))
        yield running


def open_many(stack, server, data):
    connections = []
    for _ in range(2 * FILES):
        connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        connections.append(stack.enter_context(connection))
        connection.sendall(data)
    return connections


def request_bytes():
    content = json.dumps(body()).encode()
    return b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (
        len(content),
        content,
    )


@pytest.mark.parametrize(
    ("sent", "adapter"), [(0, "red"), (20, "green"), (-1, "blue")], ids=["nothing", "head", "body"]
)
def test_waiting_connections_give_way_to_a_request_for_a_cold_adapter(cramped, sent, adapter):
    with ExitStack() as stack:
        oldest, *_ = open_many(stack, cramped, request_bytes()[:sent])
        answer = httpx.post(cramped.url + COMPLETIONS, json=body(adapter), timeout=60)
        assert answer.json()["batching"]["adapter_source"] == "disk"
        assert oldest.recv(12) == b"HTTP/1.1 503"
    assert "Running out of file descriptors" in cramped.log


def test_requests_beyond_the_limit_get_a_503_and_the_others_finish(cramped):
    with ExitStack() as stack:
        with engine_paused(cramped):
            connections = open_many(stack, cramped, request_bytes())
            shed = httpx.post(cramped.url + COMPLETIONS, json=body(), timeout=60)
            assert refusal(shed, 503)["code"] == "server_overloaded"
            assert shed.headers["retry-after"] == "1"
            assert httpx.get(cramped.url + "/health", timeout=60).status_code == 200
        statuses = [connection.recv(12)[-3:] for connection in connections]
    assert set(statuses) == {b"200", b"503"} and statuses.count(b"200") > FILES // 4
    eventually(lambda: httpx.post(cramped.url + COMPLETIONS, json=body()).status_code == 200)
    assert "Traceback" not in cramped.log


def test_the_soft_limit_is_raised_and_logged(caplog):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
        with caplog.at_level("INFO", "loraplex"):
            raise_file_limit()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)
        assert f"from {hard - 1} to {hard}" in caplog.text
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
