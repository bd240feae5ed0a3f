import pytest

from engines.trtllm import stats
from engines.trtllm.stats import Meter
from tests.engines.trtllm.work import Clock


def record(decoding, contexts=0, context_tokens=0, left_out=0):
    return {
        "iterLatencyMS": 8.0,
        "numActiveRequests": decoding + contexts + left_out,
        "numQueuedRequests": 0,
        "kvCacheStats": None,
        "inflightBatchingStats": {
            "numScheduledRequests": decoding + contexts,
            "numContextRequests": contexts,
            "numGenRequests": decoding,
            "numPausedRequests": 0,
            "numCtxTokens": context_tokens,
        },
    }


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, stats)


def test_sequences_are_scaled_by_requests_per_sequence(clock):
    meter = Meter(max_sequences=16, max_tokens=64)
    with meter.in_flight(8), meter.in_flight(2):
        clock.now += 1
        steps = meter.steps([record(10), record(1)], ())
    assert [(step.requests, step.sequences, step.seconds) for step in steps] == [
        (2, 10, 0.008),
        (1, 1, 0.008),
    ]


def test_a_step_reported_after_its_requests_ended_is_still_theirs():
    meter = Meter(max_sequences=16, max_tokens=64)
    with meter.in_flight(1), meter.in_flight(1):
        pass
    assert meter.steps([], ()) == []
    assert [step.requests for step in meter.steps([record(2)], ())] == [2]


@pytest.mark.parametrize(
    ("overlap", "reported", "seconds"),
    [(False, {}, 0.008), (True, {}, 0.004), (True, {"hostStepTimeMS": 5.0}, 0.005)],
)
def test_a_step_takes_one_loop_of_the_executor(overlap, reported, seconds):
    meter = Meter(max_sequences=16, max_tokens=64, overlap=overlap)
    assert meter.steps([record(1) | reported], ())[0].seconds == seconds


def test_idle_time_is_not_part_of_a_step_and_a_slow_step_is_not_cut(clock):
    meter = Meter(max_sequences=16, max_tokens=64)
    with meter.in_flight(1):
        for _ in range(8):
            clock.now += 0.25
            meter.steps([], ())
        records = [record(1) | {"hostStepTimeMS": time} for time in (600_000.0, 1500.0)]
        assert [step.seconds for step in meter.steps(records, ())] == [2.0, 1.5]


def test_an_iteration_that_ran_nothing_is_not_a_step():
    empty = [record(0), record(0) | {"inflightBatchingStats": None}]
    assert Meter(max_sequences=16, max_tokens=64).steps(empty, ()) == []


@pytest.mark.parametrize(
    ("records", "blocked"),
    [
        ([record(4)], ()),
        ([record(4, left_out=1)], ("sequences",)),
        ([record(1, contexts=1, context_tokens=63, left_out=1)], ("tokens",)),
        ([record(2, left_out=1)], ()),
        ([record(2, left_out=1)] * 2, ("kv_cache",)),
    ],
)
def test_the_limit_that_left_a_request_out_is_named(records, blocked):
    assert Meter(max_sequences=4, max_tokens=64).steps(records, ())[-1].blocked == blocked
