"""Recurrent state in the scheduler. The property test in test_scheduling.py covers any traffic."""

from tests.engines.native.scheduling.bare import Bare
from tests.engines.native.scheduling.test_scheduling import prompt_tokens


def cached_tokens(engine, prompt):
    key = engine.submit(prompt)
    engine.drain()
    assert engine.gave_its_own_tokens(key)
    return engine.replies[key].summary.cached_tokens


def test_a_chats_next_turn_starts_from_the_last_full_page_of_the_previous_prompt():
    engine, first = Bare(slots=4), list(range(42))
    assert cached_tokens(engine, first) == 0
    assert cached_tokens(engine, [*first, *range(100, 125)]) == 40
    assert cached_tokens(engine, [*first, *range(100, 140)]) == 64


def test_a_shared_beginning_gets_a_snapshot_once_two_prompts_have_it():
    engine, system = Bare(slots=4), list(range(21))
    counts = [cached_tokens(engine, [*system, *[user] * 9]) for user in (100, 101, 102)]
    assert counts == [0, 0, 20]


def test_choices_start_from_one_prefill():
    engine = Bare(slots=9)
    key = engine.submit(list(range(50)), n=8)
    engine.drain()
    assert prompt_tokens(engine) == [50, 0, 350] and engine.gave_its_own_tokens(key)
    assert not any(step.preempted for step in engine.steps)


def test_too_few_slots_hold_requests_back_and_are_named():
    engine = Bare(slots=2)
    keys = [engine.submit([first, 2, 3], max_tokens=30) for first in range(4)]
    engine.run(5)
    assert engine.load.state_usage == 1 and engine.load.kv_usage < 0.5
    engine.drain()
    assert all(map(engine.gave_its_own_tokens, keys)) and engine.load.state_usage == 0
    assert max(step.sequences for step in engine.steps) == 2
    assert {limit for step in engine.steps for limit in step.blocked} == {"kv_cache"}
