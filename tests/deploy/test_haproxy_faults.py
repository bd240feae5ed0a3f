"""What deploy/haproxy.cfg does when a replica is slow, refuses or dies."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.app.support import adapters_waited_for, complete, engine_paused, is_gone
from tests.deploy.balancer import haproxy
from tests.support.server import Server, eventually

pytestmark = pytest.mark.external

IN_TURN = {"balance hash var(txn.model)": "balance roundrobin"}
UNCHECKED = {"inter 500ms fall 2": "inter 1h fall 2"}
"""HAProxy does not notice a change of state, as in the moment before its next check."""


@pytest.fixture(scope="module")
def start(tiny_model, tiny_adapters):
    return lambda *flags: Server(tiny_model, "--adapters", tiny_adapters, *flags)


@pytest.fixture(scope="module")
def survivor(start):
    with start() as server:
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def answered(replica):
    return replica.metric("loraplex_http_responses_total")


def hold_in(replica, balancer, pool, **fields):
    """Return a request that waits in this replica's paused engine. The replicas take turns."""
    for _ in range(2):
        request = pool.submit(complete, balancer, "red", **fields)
        eventually(lambda request=request: request.done() or adapters_waited_for(replica))
        if not request.done():
            return request
    raise AssertionError("no request reached the replica")


def test_a_replica_that_is_slow_to_answer_its_checks_stays_in(survivor, pool):
    front_end = psutil.Process(survivor.process.pid)
    with haproxy([survivor, survivor]) as balancer:
        front_end.suspend()
        try:
            # Two checks would have failed by now if each had only its interval to answer.
            time.sleep(3)
            request = pool.submit(complete, balancer)
            time.sleep(0.5)
        finally:
            front_end.resume()
        assert request.result().status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_in_a_dying_engine_is_not_replayed_but_later_ones_are(
    start, survivor, pool, stream
):
    with start() as victim, haproxy([victim, survivor], IN_TURN | UNCHECKED) as balancer:
        with engine_paused(victim) as engine:
            request = hold_in(victim, balancer, pool, stream=stream)
            before = answered(survivor)
            engine.kill()
            failed = request.result()
        assert (failed.status_code, failed.json()["error"]["code"]) == (503, "engine_unavailable")
        assert "x-loraplex-status" not in failed.headers
        assert answered(survivor) == before

        # The victim refuses these, and once it has exited it refuses their connections.
        assert [complete(balancer).status_code for _ in range(2)] == [200, 200]
        victim.process.wait(30)
        assert [complete(balancer).status_code for _ in range(2)] == [200, 200]
        assert "status=503" in victim.log and "status=500" not in victim.log


def test_a_request_in_a_killed_server_is_not_replayed(start, survivor, pool):
    with start() as victim, haproxy([victim, survivor], IN_TURN) as balancer:
        # HAProxy reports a failure only on a client's new connection, and else closes it.
        balancer.http.headers["Connection"] = "close"
        with engine_paused(victim) as engine:
            request = hold_in(victim, balancer, pool)
            before = answered(survivor)
            victim.process.kill()
            failed = request.result()
            eventually(lambda: is_gone(engine))
        assert (failed.status_code, failed.json()["error"]["type"]) == (502, "server_error")
        assert answered(survivor) == before


def test_what_a_stopping_replica_refuses_or_cuts_off_is_replayed(start, survivor, pool):
    with (
        start("--drain-timeout", 5) as victim,
        haproxy([victim, survivor], IN_TURN | UNCHECKED) as balancer,
        engine_paused(victim),
    ):
        outlasting = hold_in(victim, balancer, pool)
        victim.process.terminate()
        eventually(lambda: victim.http.get("/health").json()["status"] == "stopping")
        assert [complete(balancer).status_code for _ in range(2)] == [200, 200]
        assert victim.metric("loraplex_http_responses_total", status="503") > 0
        assert outlasting.result().status_code == 200
        assert victim.process.wait(30) == 0


def test_with_no_replica_left_the_error_is_still_openais(start):
    with start() as only, haproxy([only, only]) as balancer:
        only.process.terminate()
        only.process.wait(30)
        refused = complete(balancer)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert refused.json()["error"].keys() == {"message", "type", "param", "code"}
