import json
import socket
import time
from concurrent.futures import as_completed
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import islice
from types import SimpleNamespace

import pytest

from app.errors import ApiError
from app.observability.metrics import Metrics
from app.serving.admission import Admission
from app.serving.lifecycle import Lifecycle
from app.settings import Settings
from tests.app.support import API_KEY, adapters_waited_for, body, complete, engine_paused, is_idle
from tests.support.server import eventually


def send_raw(server, fields, *, window=None):
    connection = socket.socket()
    if window:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
    connection.connect(("127.0.0.1", server.port))
    content = json.dumps(fields)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {API_KEY}\r\n"
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


def test_a_full_queue_is_429_and_one_adapters_flood_leaves_room_for_the_rest(guarded, pool):
    def flood(model, count, refusals, flag):
        sent = [pool.submit(complete, guarded, model) for _ in range(count)]
        for done in islice(as_completed(sent, 60), refusals):
            assert done.result().status_code == 429
            assert done.result().headers["Retry-After"] == "1"
            assert f"({flag})" in done.result().json()["error"]["message"]
            sent.remove(done)
        return sent

    refused = guarded.metric("loraplex_requests_total", outcome="refused")
    with engine_paused(guarded):
        queued = flood("red", 5, 3, "--max-queue-per-adapter")
        queued += flood("base", 6, 2, "--max-queue")
        assert adapters_waited_for(guarded) == "red"
    assert [request.result().status_code for request in queued] == [200] * 6
    assert guarded.metric("loraplex_requests_total", outcome="refused") == refused + 5
    assert adapters_waited_for(guarded) == ""


@pytest.mark.parametrize("streamed", [False, True])
def test_closing_the_socket_stops_generation_through_every_middleware(guarded, streamed):
    def cancelled():
        return guarded.metric("loraplex_requests_total", model="green", outcome="cancelled")

    before, steps = cancelled(), guarded.metric("loraplex_step_requests_count")
    with send_raw(guarded, body("green", 1000, n=16, stream=streamed)):
        eventually(lambda: guarded.metric("loraplex_requests_running"))
    eventually(lambda: cancelled() == before + 1 and is_idle(guarded))
    assert guarded.metric("loraplex_step_requests_count") - steps < 1000


def test_a_client_that_leaves_while_queued_gives_its_place_back(guarded):
    with engine_paused(guarded):
        with send_raw(guarded, body("blue")):
            eventually(lambda: adapters_waited_for(guarded) == "blue")
        eventually(lambda: adapters_waited_for(guarded) == "")
    eventually(lambda: is_idle(guarded))


def test_a_client_that_stops_reading_holds_no_page_and_nobody_up(guarded):
    def finished():
        return guarded.metric("loraplex_requests_total", model="base", outcome="ok")

    before = finished()
    # Several megabytes, which is more than the sockets' buffers hold.
    with send_raw(guarded, body("base", 500, n=32, logprobs=20, stream=True), window=1024):
        eventually(lambda: guarded.metric("loraplex_requests_running"))
        assert complete(guarded, "red").status_code == 200
        eventually(lambda: is_idle(guarded), 120)
        assert finished() == before, "the stream should still be waiting for its reader"


def test_an_idle_connection_outlives_uvicorns_five_seconds(server):
    assert Settings(model="base").keep_alive > 90
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        for idle in (0, 5.5):
            time.sleep(idle)
            connection.request("GET", "/health")
            assert json.load(connection.getresponse()) == {"status": "ready"}


def test_time_per_token_is_that_of_one_choice_however_deltas_are_batched(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        "app.serving.admission.time", SimpleNamespace(perf_counter=lambda: clock.now)
    )
    metrics = Metrics("base")
    admission = Admission(Settings(model="base"), metrics, Lifecycle(), 8)
    ticket = admission.admit("red", arrived=0.0, adapter=True, choices=4)
    for clock.now, tokens in [(5.0, 4), (6.0, 4), (9.0, 12)]:
        ticket.on_tokens(tokens)
    ticket.finish("ok")
    ticket.finish("error")
    value = metrics.registry.get_sample_value
    assert value("loraplex_time_to_first_token_seconds_sum") == 5
    assert value("loraplex_time_per_output_token_seconds_sum") == 1
    assert value("loraplex_requests_total", {"model": "red", "outcome": "error"}) is None
    assert (admission.queued, dict(admission.queued_by_adapter)) == (0, {})


def test_a_client_that_gives_up_counts_in_its_models_wait():
    metrics = Metrics("base")
    admission = Admission(Settings(model="base"), metrics, Lifecycle(), 8)
    admission.admit("red", arrived=time.perf_counter() - 30, adapter=True).finish("cancelled")
    assert metrics.usage.of("red").longest_wait >= 30
    assert metrics.registry.get_sample_value("loraplex_wait_seconds_sum", {"model": "red"}) >= 30
    assert (admission.in_flight, dict(admission.in_flight_by_model)) == (0, {})


def test_a_prompt_is_counted_once():
    metrics = Metrics("base")
    admission = Admission(Settings(model="base"), metrics, Lifecycle(), 8)
    ticket = admission.admit("base", arrived=0.0, adapter=False)
    ticket.on_prompt(7)
    ticket.finish("ok", prompt_tokens=7)
    assert metrics.usage.of("base").prompt_tokens == 7


@pytest.mark.parametrize(
    ("model", "admitted", "flag"), [("base", 14, ""), ("red", 11, "-per-adapter")]
)
def test_requests_that_began_by_pausing_others_still_fill_the_queue(model, admitted, flag):
    admission = Admission(Settings(model="base", max_queue=6), Metrics("base"), Lifecycle(), 8)
    admit = partial(admission.admit, model, arrived=0.0, adapter=model != "base")
    for _ in range(admitted):
        ticket = admit()
        ticket.on_tokens(1)
    with pytest.raises(ApiError, match=rf"\(--max-queue{flag}\)"):
        admit()
    ticket.finish("ok")
    assert admit().outcome is None
