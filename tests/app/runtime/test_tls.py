"""TLS in the real HTTP server, with a small app behind it and short clocks."""

import logging
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
import uvloop

from adapters.errors import LoraplexError
from app.api import limits
from app.api.json_output import PIECE_BYTES
from app.runtime import acceptor
from app.runtime.process import HttpServer
from app.runtime.tls import load_tls
from tests.app.runtime.certificates import make_certificate
from tests.app.runtime.test_connections import GET, LONG, answers, count_bytes
from tests.support.server import eventually

PIECES = 256


async def app(scope, receive, send):
    """/pieces writes a large answer as the routes do. Other paths count the body's bytes."""
    if scope["path"] != "/pieces":
        return await count_bytes(scope, receive, send)
    await send({"type": "http.response.start", "status": 200, "headers": []})
    for _ in range(PIECES):
        await send({"type": "http.response.body", "body": LONG[:PIECE_BYTES], "more_body": True})
    await send({"type": "http.response.body"})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def trust(pair):
    return ssl.create_default_context(cafile=pair[0])


@contextmanager
def serving(pair):
    listener = socket.create_server(("127.0.0.1", 0))
    server = HttpServer(app, listener, keep_alive=60, tls=load_tls(*pair))
    server.address = listener.getsockname()
    server.url = f"https://127.0.0.1:{server.address[1]}"
    thread = threading.Thread(target=lambda: uvloop.run(server.serve()))
    thread.start()
    try:
        eventually(lambda: server.started)
        yield server
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture
def https(pair, caplog):
    with serving(pair) as server:
        yield server
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


@pytest.fixture
def connect(https, trust):
    """Opens a connection, and shakes hands unless it is to stay `raw`."""

    def connect(raw=False):
        connection = socket.create_connection(https.address, timeout=30)
        if not raw:
            connection = trust.wrap_socket(connection, server_hostname="127.0.0.1")
        return stack.enter_context(connection)

    with ExitStack() as stack:
        yield connect


@pytest.fixture
def short_clocks(monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_SECONDS", 0.5)
    monkeypatch.setattr(limits, "STALLED_READER_SECONDS", 0.5)


def rest(connection):
    """What the server sends until it closes the connection."""
    with suppress(ConnectionResetError), connection.makefile("rb") as stream:
        return stream.read()
    return b""


def test_large_bodies_pass_both_ways_after_clients_that_fail_the_handshake(https, trust):
    for url in https.url, https.url.replace("https", "http"):
        with pytest.raises(httpx.TransportError):
            httpx.get(url)
    with httpx.Client(base_url=https.url, verify=trust, timeout=30) as client:
        assert int(client.post("/", content=LONG).text) == len(LONG)
        last = client.get("/pieces", headers={"Connection": "close"})
        assert len(last.content) == PIECES * PIECE_BYTES


def test_a_client_that_stalls_in_the_handshake_or_after_it_is_dropped(connect, short_clocks):
    silent, half_hello, half_head = connect(raw=True), connect(raw=True), connect()
    half_hello.sendall(b"\x16\x03\x01\x02\x00\x01")
    half_head.sendall(GET)
    assert rest(silent) == rest(half_hello) == b""
    assert rest(half_head).startswith(b"HTTP/1.1 408")


def test_too_many_header_bytes_are_a_431(connect):
    connection = connect()
    connection.sendall(GET + b"X: " + LONG)
    assert next(answers(connection))[0] == 431


def test_an_answer_that_nobody_reads_is_not_kept(https, connect, short_clocks):
    connect().sendall(b"GET /pieces HTTP/1.1\r\n\r\n")
    connections = https.server_state.connections
    eventually(lambda: any(each.flow.write_paused for each in list(connections)))
    eventually(lambda: not connections)


@pytest.mark.parametrize("raw", [True, False], ids=["in the handshake", "idle"])
def test_waiting_connections_give_way(https, connect, trust, monkeypatch, raw):
    monkeypatch.setattr(acceptor, "_max_connections", lambda: 8)
    monkeypatch.setattr(acceptor, "SPARE_CONNECTIONS", 2)
    oldest, *_ = [connect(raw) for _ in range(16)]
    assert httpx.get(https.url, verify=trust, timeout=30).status_code == 200
    assert rest(oldest)[:12] == (b"" if raw else b"HTTP/1.1 503")


def test_clients_that_keep_their_connections_do_not_hold_up_a_stop(pair, trust, caplog):
    with httpx.Client(verify=trust) as client, ExitStack() as stack:
        with serving(pair) as server:
            in_handshake = stack.enter_context(socket.create_connection(server.address, 30))
            assert client.get(server.url).status_code == 200
        assert not server.server_state.connections
        assert rest(in_handshake) == b""
    assert caplog.text == ""


def test_the_key_can_be_in_the_certificates_file(pair, tmp_path):
    both = tmp_path / "both.pem"
    both.write_bytes(b"".join(file.read_bytes() for file in pair).replace(b"\n", b"\r\n"))
    assert load_tls(both, None).minimum_version >= ssl.TLSVersion.TLSv1_2


def test_files_that_cannot_serve_are_refused_with_a_remedy(pair, tmp_path):
    cert, key = pair
    _, other_key = make_certificate(tmp_path / "other")
    for files, message in {
        (None, key): "add --ssl-certfile",
        (tmp_path / "gone", key): "^--ssl-certfile .*gone: No such file",
        (cert, tmp_path): "^--ssl-keyfile .*: Is a directory",
        (key, cert): "^--ssl-certfile .*key.pem holds no certificate",
        (cert, None): "cert.pem holds no private key. Give --ssl-keyfile",
        (cert, other_key): "other/key.pem does not belong to",
        make_certificate(tmp_path / "locked", "secret"): "has a passphrase.*openssl pkey",
    }.items():
        with pytest.raises(LoraplexError, match=message):
            load_tls(*files)
