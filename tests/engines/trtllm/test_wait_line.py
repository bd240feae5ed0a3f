import asyncio
from unittest.mock import Mock

import pytest

from adapters.errors import AdapterError
from engines.trtllm import wait_line
from engines.trtllm.wait_line import PATIENCE, WaitLine
from tests.engines.trtllm.work import Clock, Work

GRACE = 1.5


class Tier:
    def __init__(self, budget, max_entries):
        self.evicted, self.tasks = [], []
        self.line = WaitLine(
            budget, self.evicted.append, grace=GRACE, remedy="", max_entries=max_entries
        )

    async def hold(self, key, nbytes=1, cost=0):
        work = Work(cost)
        await self.line.acquire(key, nbytes, work)
        return work

    def ask(self, key, nbytes=1):
        self.tasks.append(asyncio.create_task(self.hold(key, nbytes)))
        return self.tasks[-1]


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, wait_line)


@pytest.fixture
async def make_tier(clock):
    tiers = []

    def make(budget=100, max_entries=None):
        tiers.append(Tier(budget, max_entries))
        return tiers[-1]

    yield make
    for task in tiers[0].tasks:
        task.cancel()
    await clock.advance()


async def test_one_adapter_drains_and_is_then_paused(make_tier, clock):
    tier = make_tier(max_entries=3)
    works = {key: await tier.hold(key, cost=cost) for key, cost in [("a", 5), ("b", 1), ("c", 9)]}
    await clock.advance(100)  # Patience counts from when the cold adapter is blocked.
    cold = tier.ask("cold")
    await clock.advance(PATIENCE / 2)
    tier.line.release("b", await asyncio.wait_for(tier.hold("b"), 5))

    await clock.advance(PATIENCE / 2)
    later = {key: tier.ask(key) for key in works}
    await clock.advance(GRACE / 2)
    assert [key for key, task in later.items() if not task.done()] == ["b"]
    assert not any(work.paused for work in works.values())

    await clock.advance(GRACE / 2)
    assert [key for key, work in works.items() if work.paused] == ["b"]
    tier.line.release("b", works["b"])
    await clock.advance()
    assert cold.done() and tier.evicted == ["b"] and not later["b"].done()


@pytest.mark.parametrize(("nbytes", "victims"), [(1, "a"), (2, "ab"), (4, "c"), (5, "ac")])
async def test_no_more_bytes_drain_than_are_needed(make_tier, clock, nbytes, victims):
    tier = make_tier(budget=6)
    sizes = {"a": 1, "b": 1, "c": 4}
    works = {key: await tier.hold(key, sizes[key], cost=ord(key)) for key in sizes}
    tier.ask("cold", nbytes)
    await clock.advance(PATIENCE)
    await clock.advance(GRACE)
    assert "".join(key for key, work in works.items() if work.paused) == victims


async def test_each_cold_adapter_drains_one_place_however_many_requests_it_has(make_tier, clock):
    tier = make_tier(max_entries=4)
    works = [await tier.hold(key) for key in "abcd"]
    for key in "xxxyyy":
        tier.ask(key)
    await clock.advance(PATIENCE)
    await clock.advance(GRACE)
    assert sum(work.paused for work in works) == 2


async def test_an_adapter_that_has_just_got_a_place_keeps_it(make_tier, clock):
    tier = make_tier(max_entries=1)
    first = await tier.hold("a")
    second, _ = tier.ask("b"), tier.ask("c")
    await clock.advance(100)
    tier.line.release("a", first)
    await clock.advance(PATIENCE / 2)
    await clock.advance(GRACE)
    assert not second.result().paused
    await clock.advance(GRACE)
    assert second.result().paused


async def test_draining_ends_when_the_cold_request_leaves(make_tier, clock):
    tier = make_tier(max_entries=1)
    work, cold = await tier.hold("a"), tier.ask("cold")
    await clock.advance(PATIENCE)
    blocked = tier.ask("a")
    await clock.advance()
    assert not blocked.done()
    cold.cancel()
    await clock.advance(100)
    assert blocked.done() and not work.paused and not tier.line.waiting


async def test_a_pinned_adapter_never_drains_and_can_rule_a_waiter_out(make_tier, clock):
    tier = make_tier(max_entries=2)
    pinned, other = await tier.hold("a"), await tier.hold("b", cost=9)
    tier.line.pin("a", 1)
    cold = tier.ask("cold")
    await clock.advance(PATIENCE)
    await clock.advance(GRACE)
    assert other.paused and not pinned.paused
    tier.line.pin("b", 1)
    with pytest.raises(AdapterError, match="--max-loras"):
        await cold


async def test_waking_and_cancelling_leave_the_rest_of_the_line_alone(make_tier, clock):
    tier = make_tier(max_entries=1)
    work = await tier.hold("a")
    waiting = [tier.ask(str(number)) for number in range(2048)]
    await clock.advance()
    tier.line.lru.make_room = tried = Mock(wraps=tier.line.lru.make_room)
    waiting[1000].cancel()
    tier.line.release("a", work)
    await clock.advance()
    assert [task.done() for task in waiting].count(True) == 2 and waiting[0].done()
    assert tried.call_count < 30  # Most of these come from the reviews.
