"""`priority` orders a tenant's own requests, starves none, and wins nothing from other tenants."""

import random
from collections import Counter

import pytest

from engines.native.scheduling.priority import URGENT_LEAD
from tests.engines.native.scheduling.bare import Bare, ref
from tests.engines.native.scheduling.test_fairness import A_FEW, FOREVER, counting, prompt, total


def test_prompts_are_computed_in_the_order_of_priority_whatever_their_adapter_or_length():
    engine = counting(tokens=32)
    for name in "ab":
        engine.submit(adapter=ref(name))
    engine.drain()
    engine.runner.served.clear()
    keys = {
        priority: engine.submit(
            [priority] * length, max_tokens=1, priority=priority, adapter=ref(name)
        )
        for priority, length, name in [(3, 32, "a"), (0, 64, "b"), (-7, 96, "a"), (1, 32, "b")]
    }
    engine.drain()
    order = [next(iter(served)) for served in engine.runner.served]
    assert order == [keys[-7]] * 3 + [keys[0]] * 2 + [keys[1], keys[3]]


@pytest.mark.parametrize("places", [1, 8])
def test_rows_go_to_the_most_urgent_and_now_and_then_to_all(places):
    engine = counting(sequences=places)
    keys = [engine.submit(n=8, max_tokens=FOREVER, priority=priority) for priority in (2, 1, 0)]
    engine.run(100)
    engine.runner.served.clear()
    engine.run(6 * (URGENT_LEAD + 1))
    served = total(engine.runner.served)
    assert [served[key] for key in keys[:2]] == [2 * places] * 2
    assert served.total() == 6 * (URGENT_LEAD + 1) * places


def test_rows_that_the_most_urgent_cannot_use_go_to_the_next():
    engine = counting(sequences=8)
    keys = [engine.submit(n=n, max_tokens=FOREVER, priority=p) for p, n in enumerate([3, 9, 9])]
    engine.run(12)
    assert engine.runner.served[-1] == {keys[0]: 3, keys[1]: 5}


def test_a_late_prompt_waits_for_a_flood_of_urgent_ones_but_not_for_ever():
    engine, rng = counting(sequences=64, tokens=64), random.Random(0)
    engine.submit(*(prompt(rng, 32) for _ in range(1000)), max_tokens=1)
    late = engine.submit(prompt(rng, 256), max_tokens=1, priority=1)
    passes = engine.steps_to_first_token(late)
    assert URGENT_LEAD * 4 <= passes <= (URGENT_LEAD + 1) * 4 + A_FEW


def test_an_urgent_request_takes_the_pages_of_less_urgent_ones_which_resume_unchanged():
    engine = Bare(pages=40, sequences=8, tokens=64)
    late = [engine.submit([index] * 30, max_tokens=9, priority=1) for index in range(4)]
    engine.run(4)
    urgent = [engine.submit([9 + index] * 30, max_tokens=9) for index in range(4)]
    assert engine.steps_to_first_token(urgent[-1]) <= A_FEW
    assert not any(engine.replies[key].summary for key in late)
    engine.drain()
    assert all(map(engine.gave_its_own_tokens, late + urgent))


def test_a_late_request_takes_no_pages_from_urgent_ones_on_arrival():
    engine = counting(pages=40, sequences=8, tokens=256)
    engine.submit([1] * 140, max_tokens=20)
    engine.run(2)
    late = engine.submit([2] * 24, max_tokens=1, priority=1)
    assert engine.steps_to_first_token(late) > 15
    assert not any(step.preempted for step in engine.steps)


@pytest.mark.parametrize(
    "limits",
    [{"sequences": 1}, {"sequences": 8}, {"tokens": 16}, {"pages": 160}],
    ids=str,
)
def test_no_use_of_priorities_wins_a_tenant_more_than_its_share(limits):
    engine, rng = counting(**{"sequences": 64, "tokens": 64} | limits), random.Random(0)
    priorities = {"plain": lambda: 0, "pushy": lambda: rng.choice([-(2**31), -5, 0, 7])}
    tenant_of, clients = {}, {(tenant, i): None for tenant in priorities for i in range(30)}
    for _ in range(700):
        for (tenant, index), key in clients.items():
            if key is None or engine.replies[key].summary:
                options = {"tenant": tenant, "priority": priorities[tenant]()}
                key = engine.submit(prompt(rng, 24), max_tokens=16, **options)
                clients[tenant, index], tenant_of[key] = key, tenant
        engine.step()
    # A tenant whose requests end sooner sends more prompts, so the answers' tokens are compared.
    answered = Counter()
    for key, reply in engine.replies.items():
        answered[tenant_of[key]] += len(reply.tokens.get(0, []))
    assert 0.4 < answered["pushy"] / answered.total() < 0.53
