"""The recent figures, against a clock that the tests move."""

import operator
from types import SimpleNamespace

import pytest

from app.observability.passes import STEPS_KEPT, Hold, RecentPasses
from app.observability.refusals import RecentRefusals
from app.observability.usage import RecentUsage, Usage
from engines.protocol import StepStats


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    clock.monotonic = lambda: clock.now
    for module in "passes", "refusals", "usage":
        monkeypatch.setattr(f"app.observability.{module}.time", clock)
    return clock


def step(requests=1, **fields):
    return StepStats(**{"requests": requests, "sequences": 1, "tokens": 10, "seconds": 0} | fields)


def test_the_last_ratio_stays_and_the_rate_falls(clock):
    passes = RecentPasses()
    passes.add(step(1))
    clock.now += 100
    for _ in range(2 * STEPS_KEPT):
        passes.add(step(4))
    assert passes.tokens_per_second() > 0
    clock.now += 3600
    latest = passes.latest()
    assert (latest.passes, latest.requests / latest.passes) == (2 * STEPS_KEPT, 4)
    assert passes.tokens_per_second() == 0


def test_a_pass_longer_than_the_window_does_not_inflate_the_rate(clock):
    passes = RecentPasses()
    passes.add(step(tokens=200, seconds=20))
    assert passes.tokens_per_second() == 10


def test_a_limit_is_remembered_after_the_tail_of_its_burst_and_a_rare_one_is_not(clock):
    passes = RecentPasses()
    for index in range(10):
        passes.add(step(blocked=("sequences",) if index else ("tokens",)))
    for _ in range(20):
        clock.now += 1
        passes.add(step())
    assert passes.holds() == {"sequences": Hold(blocked=9, passes=10, at=1000)}


def test_usage_covers_a_minute_and_then_takes_no_memory(clock):
    usage = RecentUsage()
    for prompt, wait in (3, 2.0), (4, 1.0):
        usage.add_tokens("red", prompt=prompt, completion=10)
        usage.add_wait("red", wait)
        usage.add_refusal("red", "queue")
        clock.now += 25
    assert usage.of("red") == Usage(7, 20, 2, 3.0, 2.0, {"queue": 2})
    assert usage.by_model(lambda used: used.tokens, operator.add) == {"red": 27}
    clock.now += 15
    assert usage.of("red") == Usage(4, 10, 1, 1.0, 1.0, {"queue": 1})
    assert usage.total_tokens() == 14

    for index in range(600):
        clock.now += 1
        usage.add_tokens(f"adapter-{index}", completion=1)
    assert usage.of("red") == Usage()
    assert sum(len(bucket.models) for bucket in usage._buckets) <= 60


def test_refusals_are_those_of_the_minute_before_the_last(clock):
    refusals = RecentRefusals()
    for _ in range(600):
        clock.now += 0.5
        refusals.add("x" * 10_000)
    clock.now += 3600
    assert 110 <= refusals.count <= 120
    assert len(refusals.message) < 1000
