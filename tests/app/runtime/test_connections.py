"""The limits on connections. A small app stands behind the real HTTP server, with short clocks."""

import asyncio
import json
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import uvloop

from app.api import limits
from app.runtime.process import HttpServer
from tests.support.server import eventually

SECONDS = 1.0
GET = b"GET / HTTP/1.1\r\nHost: test\r\n"
CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


def post(length, path=b"/"):
    return b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (path, length)


async def count_bytes(scope, receive, send):
    """Answers with the body's size. /early does not read it, /slow waits, and /large says more."""
    size, more = 0, scope["path"] != "/early"
    while more:
        message = await receive()
        size, more = size + len(message.get("body", b"")), message.get("more_body")
    if scope["path"] == "/slow":
        await asyncio.sleep(2 * SECONDS)
    body = b"x" * 2**25 if scope["path"] == "/large" else b"%d" % size
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@pytest.fixture(scope="module")
def http():
    listener = socket.create_server(("127.0.0.1", 0))
    server = HttpServer(count_bytes, listener, keep_alive=3)
    server.address = listener.getsockname()
    thread = threading.Thread(target=lambda: uvloop.run(server.serve()))
    thread.start()
    eventually(lambda: server.started)
    yield server
    server.should_exit = True
    thread.join()


@pytest.fixture
def connect(http):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(socket.create_connection(http.address, timeout=30))


@pytest.fixture
def short_clocks(monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_SECONDS", SECONDS)
    monkeypatch.setattr(limits, "STALLED_READER_SECONDS", SECONDS)


def answers(connection):
    """Yields each response's status and body, until the server closes the connection."""
    with connection.makefile("rb") as stream, suppress(ConnectionResetError):
        while line := stream.readline():
            headers = dict(h.split(b": ", 1) for h in iter(stream.readline, b"\r\n"))
            yield int(line.split()[1]), stream.read(int(headers[b"content-length"]))


def error_codes(connection):
    return [(status, json.loads(body)["error"]["code"]) for status, body in answers(connection)]


LONG = b"a" * 2**22
TOO_LARGE = {
    "one header": GET + b"X: " + LONG + b"\r\n\r\n",
    "long headers": GET + (b"X: " + LONG[:8000] + b"\r\n") * 500 + b"\r\n",
    "tiny headers": GET + b"a:\r\n" * 5000 + b"\r\n",
    "url": b"GET /" + LONG + b" HTTP/1.1\r\n\r\n",
    "blank lines": b"\r\n" * 2**20 + GET + b"\r\n",
    "one extension": CHUNKED + b"1;" + LONG + b"\r\nx\r\n0\r\n\r\n",
    "many extensions": CHUNKED + (b"1;" + LONG[:1000] + b"\r\nx\r\n") * 1000 + b"0\r\n\r\n",
    "trailer": CHUNKED + b"1\r\nx\r\n" * 50_000 + b"0\r\nX: " + LONG[: 2**18] + b"\r\n\r\n",
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_too_many_header_bytes_are_a_431_that_the_sender_can_read(connect, kind):
    connection = connect()
    connection.sendall(TOO_LARGE[kind])
    assert error_codes(connection) == [(431, "headers_too_large")]


def test_the_limit_is_for_each_request_and_leaves_bodies_out(connect):
    connection = connect()
    large_head = GET + b"Cookie: " + LONG[: limits.HEADER_BYTES - 100] + b"\r\n\r\n"
    tiny_chunks = CHUNKED + b"1\r\nx\r\n" * 100_000 + b"0\r\n\r\n"
    connection.sendall(large_head * 2 + post(len(LONG)) + LONG + tiny_chunks)
    replies = answers(connection)
    assert [int(next(replies)[1]) for _ in range(4)] == [0, 0, len(LONG), 100_000]


def test_pipelined_requests_are_parsed_only_as_they_are_answered(http, connect):
    connection = connect()
    connection.sendall(post(0, b"/slow") + (post(1) + b"x") * 2000)

    def queues():
        return [len(each.pipeline) for each in list(http.server_state.connections)]

    eventually(lambda: any(queues()))
    time.sleep(0.2)
    assert max(queues()) < 200
    replies = answers(connection)
    assert [next(replies)[1] for _ in range(2001)] == [b"0"] + [b"1"] * 2000


def test_a_client_that_stalls_is_dropped(connect, short_clocks):
    silent, half_head, short_body, answered_early, second = (connect() for _ in range(5))
    half_head.sendall(GET)
    short_body.sendall(post(len(LONG)) + LONG[:-1])
    answered_early.sendall(post(10, b"/early") + b"x")
    second.sendall(GET + b"\r\n" + GET)
    assert error_codes(silent) == []
    assert error_codes(half_head) == error_codes(short_body) == [(408, "request_timeout")]
    assert [status for status, _ in answers(answered_early)] == [200]
    assert [status for status, _ in answers(second)] == [200, 408]


@pytest.mark.parametrize("start", [GET + b"X: ", post(10_000)], ids=["head", "body"])
def test_a_client_that_drips_is_dropped(connect, short_clocks, start):
    connection = connect()
    connection.sendall(start)
    with pytest.raises(ConnectionError):
        for _ in range(600):
            connection.sendall(b"a")
            time.sleep(0.05)


def test_a_slow_upload_and_a_slow_answer_outlast_the_deadline(connect, short_clocks):
    waiting, uploading = connect(), connect()
    waiting.sendall(post(0, b"/slow"))
    uploading.sendall(post(40_000))
    for _ in range(40):
        uploading.sendall(LONG[:1000])
        time.sleep(0.05)
    assert next(answers(uploading)) == (200, b"40000")
    assert next(answers(waiting)) == (200, b"0")


def test_between_requests_only_keep_alive_counts(connect, short_clocks):
    connection = connect()
    replies = answers(connection)
    connection.sendall(GET + b"\r\n")
    assert next(replies)[0] == 200
    time.sleep(1.5 * SECONDS)
    # This answer comes before its body, after which uvicorn alone would never close.
    connection.sendall(post(1, b"/early"))
    assert next(replies)[0] == 200
    connection.sendall(b"x")
    assert list(replies) == []


def test_an_answer_that_nobody_reads_is_not_kept(http, connect, short_clocks):
    connect().sendall(post(0, b"/large"))

    def unsent():
        connections = list(http.server_state.connections)
        return any(each.flow.write_paused for each in connections)

    eventually(unsent)
    eventually(lambda: not unsent())


def test_a_large_body_ends_where_it_says_and_hides_no_headers_behind_it(connect):
    connection = connect()
    padded = b"POST / HTTP/1.1\r\nContent-Length: %b%d\r\n\r\n" % (b"0" * 5000, 2**20)
    too_long = GET + b"X: " + b"x" * (limits.HEADER_BYTES + 2**14) + b"\r\n\r\n"
    connection.sendall(padded + bytes(2**20) + post(5) + b"12345" + too_long)
    first, second, third = answers(connection)
    assert (first, second, third[0]) == ((200, b"1048576"), (200, b"5"), 431)
