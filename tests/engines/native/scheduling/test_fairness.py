"""Bounds on waits, shares and a step's cost. They count passes and operations, never seconds."""

import random
import sys
from collections import Counter
from functools import partial
from itertools import pairwise
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.native.process.messages import Cancel
from engines.native.scheduling.page_line import SHORTEST_TURN, TURN_SPACING
from tests.engines.native.scheduling.bare import PAGE, Bare, CountingRunner, ref

A_FEW = 4
"""A newcomer's first token is read within this many passes, one of which is the overlap."""
FOREVER = 100_000
SEEDS = st.randoms(use_true_random=True)


def counting(**limits):
    return Bare(**{"pages": 20_000, "device": 10**4, "host": 10**4} | limits, runner=CountingRunner)


def prompt(rng, length):
    """No two of these share a page."""
    return [rng.getrandbits(30)] * length


def crowd(rng):
    """Return {tenant: {adapter: how many requests}}, with very uneven numbers."""
    return {
        tenant: {f"{tenant}{index}": rng.choice([1, 2, 7]) for index in range(rng.randint(1, 3))}
        for tenant in "xyz"[: rng.randint(1, 3)]
    }


def submit_crowd(engine, owners, submit):
    """Return the owners of each request, and the share of the engine that is its due."""
    dues = {}
    for tenant, adapters in owners.items():
        for name, requests in adapters.items():
            for _ in range(requests):
                key = submit(tenant=tenant, adapter=ref(name))
                dues[key] = 1 / (len(owners) * len(adapters) * requests)
    engine.run(30)
    return dues


def total(passes):
    tokens = Counter()
    for served in passes:
        tokens.update(served)
    return tokens


def assert_shares(passes, dues):
    served = total(passes)
    for key, due in dues.items():
        assert served[key] / served.total() == pytest.approx(due, rel=0.1)


def longest_wait(passes, key):
    turns = [-1, *(index for index, served in enumerate(passes) if key in served), len(passes)]
    return max(later - earlier for earlier, later in pairwise(turns))


@settings(max_examples=25)
@given(SEEDS)
def test_decode_rows_are_shared_equally_and_nobody_misses_a_round(rng):
    places = rng.choice([1, 3, 8])
    engine = counting(sequences=places, tokens=64, overlaps=rng.random() < 0.5)

    def submit(**owner):
        return engine.submit(prompt(rng, 3), n=rng.choice([8, 30]), max_tokens=FOREVER, **owner)

    dues = submit_crowd(engine, crowd(rng), submit)
    engine.run(2 * len(dues))
    engine.runner.served.clear()
    engine.run(700)
    assert_shares(engine.runner.served, dues)
    for key, due in dues.items():
        # A request that is due a tenth of four rows has one in every third pass.
        assert longest_wait(engine.runner.served, key) <= 1 / (due * places) + 2
    assert all(served.total() == places for served in engine.runner.served)


@settings(max_examples=10)
@given(SEEDS)
def test_prefill_tokens_are_shared_equally_whatever_the_prompts_lengths(rng):
    engine, owners, passes = counting(sequences=64, tokens=256), crowd(rng), 200

    def submit(tenant, adapter):
        # It has more prompts than its due will get through, so that it always wants more.
        flows = len(owners) * len(owners[tenant]) * owners[tenant][adapter.name]
        length = rng.choice([16, 30, 60])
        prompts = [prompt(rng, length) for _ in range(3 * passes * 256 // (flows * length))]
        return engine.submit(*prompts, max_tokens=1, tenant=tenant, adapter=adapter)

    dues = submit_crowd(engine, owners, submit)
    engine.runner.served.clear()
    engine.run(passes)
    assert_shares(engine.runner.served, dues)
    for key, due in dues.items():
        # It waits while its due adds up to two of the longest prompts, at the most.
        assert longest_wait(engine.runner.served, key) <= 2 * 60 / (due * 256) + 2


@settings(max_examples=4)
@given(SEEDS)
def test_a_full_kv_cache_is_shared_equally_between_adapters_and_wastes_little(rng):
    engine, owner = counting(pages=240, sequences=64, tokens=64), {}
    clients = {"a": 20, "b": rng.choice([20, 60]), "c": rng.choice([20, 200])}
    live = Counter()
    for _ in range(1500):
        for key in [key for key in engine.replies if engine.replies[key].summary]:
            del engine.replies[key]
            live[owner[key]] -= 1
        for name, count in clients.items():
            for _ in range(count - live[name]):
                owner[engine.submit(prompt(rng, 24), adapter=ref(name), max_tokens=16)] = name
            live[name] = count
        engine.step()
    assert all("kv_cache" in step.blocked for step in engine.steps[100:])
    served = Counter()
    for key, tokens in total(engine.runner.served[300:]).items():
        served[owner[key]] += tokens
    for name in clients:
        assert served[name] / served.total() == pytest.approx(1 / 3, rel=0.1)
    finished = len(owner) - live.total()
    assert sum(step.tokens for step in engine.steps) < 1.25 * finished * (24 + 16)


@settings(max_examples=30)
@given(SEEDS)
def test_a_short_request_starts_in_a_few_passes_beside_any_flood(rng):
    engine = counting(
        pages=rng.choice([400, 10**4]),
        sequences=rng.choice([1, 4, 32]),
        tokens=rng.choice([64, 256]),
    )
    engine.submit(adapter=ref("quiet"))
    for _ in range(rng.choice([1, 5, 40])):
        prompts = [prompt(rng, rng.choice([40, 300])) for _ in range(rng.choice([1, 8]))]
        adapter = ref(f"flood-{rng.randrange(4)}")
        engine.submit(*prompts, adapter=adapter, n=rng.choice([1, 32]), max_tokens=400)
    for _ in range(5):
        engine.run(rng.randint(10, 40))
        key = engine.submit(prompt(rng, 4), adapter=ref("quiet"), max_tokens=1)
        assert engine.steps_to_first_token(key) <= A_FEW


@pytest.mark.parametrize("limits", [{"sequences": 4}, {"pages": 40}, {"tokens": 4}])
def test_a_newcomer_pauses_its_equals_and_they_resume_with_the_same_tokens(limits):
    engine = Bare(**{"pages": 400, "sequences": 8, "tokens": 64} | limits)
    streams = [engine.submit([index] * 4, max_tokens=60) for index in range(4)]
    engine.run(36)
    assert not any(engine.replies[key].summary for key in streams)
    newcomer = engine.submit([9] * 4, max_tokens=20)
    assert engine.steps_to_first_token(newcomer) <= A_FEW
    engine.drain()
    assert all(map(engine.gave_its_own_tokens, [*streams, newcomer]))


def test_a_thousand_choices_get_everything_alone_and_one_share_in_company():
    engine = counting(sequences=64, tokens=512)
    large = engine.submit(*[[index] * 9 for index in range(8)], n=128, max_tokens=4000)
    engine.run(20)
    assert engine.runner.served[-1] == {large: 64}
    others = [engine.submit(n=100, max_tokens=4000) for _ in range(3)]
    engine.run(20)
    assert engine.runner.served[-1] == dict.fromkeys([large, *others], 16)


def test_a_request_takes_no_pages_for_prompts_that_it_could_not_run():
    engine = counting(sequences=8, tokens=512)
    key = engine.submit(*[[index] * PAGE for index in range(100)], max_tokens=12)
    while not engine.replies[key].summary:
        engine.step()
        assert engine.pool.pages - engine.pool.free <= 2 * 8 * 4
    assert len(engine.steps) < 1.25 * 100 * 12 / 8


def test_equal_prompts_run_in_turn_and_a_shared_prefix_runs_once():
    engine = counting(tokens=32)
    keys = [engine.submit([1] * 320 + [index] * 32, max_tokens=1) for index in range(8)]
    engine.drain()
    assert [next(iter(served)) for served in engine.runner.served] == [keys[0]] * 10 + keys


def test_a_long_prompt_is_not_starved_by_an_endless_stream_of_short_ones():
    engine, rng = counting(sequences=64, tokens=64), random.Random(0)
    long, clients = engine.submit(prompt(rng, 640), max_tokens=1), [None] * 16
    while not engine.replies[long].summary:
        for index, key in enumerate(clients):
            if key is None or engine.replies[key].summary:
                clients[index] = engine.submit(prompt(rng, 32), max_tokens=1)
        engine.step()
        # With an equal share among 17 it would take 170 passes.
        assert len(engine.steps) < 3 * 170


def test_a_prompt_that_needs_most_of_the_kv_cache_gets_its_turn():
    engine = counting(pages=100, sequences=64, tokens=512)
    for index in range(8):
        engine.submit([index] * 4, max_tokens=300)
    engine.run(30)
    first, second = (engine.submit([token] * 360, max_tokens=SHORTEST_TURN) for token in (8, 9))
    assert engine.steps_to_first_token(first) <= A_FEW
    # Even one sequence samples a token in every pass, which is what turns are counted in.
    assert engine.steps_to_first_token(second) <= TURN_SPACING * 360
    engine.drain()
    assert all(reply.summary for reply in engine.replies.values())


def lines_run(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line" and not frame.f_globals["__name__"].startswith("tests.")
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


WAITS = {
    "for a row": ({}, lambda index: {}),
    "for a row, on many adapters": ({}, lambda index: {"adapter": ref(f"a{index % 500}")}),
    "for a row, at many priorities": ({}, lambda index: {"priority": index}),
    "for pages": ({"pages": 64 * 190}, lambda index: {}),
    "for a place on the device": ({"loras": 1}, lambda index: {"adapter": ref(f"a{index % 500}")}),
    "for room on the host": ({"host": 1}, lambda index: {"adapter": ref(f"a{index % 500}")}),
    "for a read": ({}, lambda index: {"adapter": ref(f"hung{index % 500}")}),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_step_costs_the_same_with_2048_waiting_as_with_none(wait):
    limits, options = WAITS[wait]
    costs = []
    for waiting in (0, 2048):
        engine = counting(sequences=64, tokens=8192, **limits)
        for index in range(64):
            name = f"running-{index}" if "many adapters" in wait else "running"
            engine.submit([-index] * 400, adapter=ref(name), max_tokens=FOREVER)
        engine.run(50, seconds=0)
        for index in range(waiting):
            length = 600 if wait == "for pages" else 1
            engine.submit([index + 1] * length, max_tokens=FOREVER, **options(index))
        engine.run(300, seconds=0)
        # The median leaves out the few steps in which a turn changes hands.
        costs.append(median(lines_run(partial(engine.step, 0)) for _ in range(9)))
        assert engine.load.waiting >= waiting and engine.steps[-1].sequences >= 50
    # Choosing who gets each row adds a few lines for each row, however many wait.
    assert costs[1] < 1.2 * costs[0]


def test_cancelling_costs_only_what_is_cancelled():
    costs = []
    for ahead in (0, 19):
        engine = counting(sequences=8, tokens=8)
        prompts = [[index] * 40 for index in range(1024)]
        *_, last = (engine.submit(*prompts, max_tokens=100) for _ in range(ahead + 1))
        engine.step()
        costs.append(lines_run(partial(engine.core.handle, Cancel(last))))
    assert costs[1] < 1.1 * costs[0] < 60 * 1024
