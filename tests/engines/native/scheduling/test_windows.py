"""Sliding windows in the scheduler. The property test in test_scheduling.py covers any traffic."""

from engines.native.scheduling.page_groups import most_pages
from tests.engines.native.scheduling.bare import PAGE, Bare
from tests.engines.native.scheduling.test_scheduling import prompt_tokens
from tests.engines.native.scheduling.test_state import cached_tokens

WINDOWS = None, 8, 8


def test_a_sequence_never_holds_more_than_its_windows_and_one_chunk():
    engine = Bare(pages=1000, tokens=16, windows=WINDOWS)
    key, held = engine.submit(list(range(300)), max_tokens=100), []
    while engine.step():
        held.append(engine.pool.pages - engine.pool.free)
    assert engine.gave_its_own_tokens(key)
    assert max(held) in range(100, 100 + 2 * 3 + 1) and most_pages(400, WINDOWS, PAGE, 16) == 114


def test_a_prompt_that_only_just_fits_runs_at_full_speed():
    engine = Bare(pages=most_pages(325, WINDOWS, PAGE, 16), tokens=16, windows=WINDOWS)
    key = engine.submit(list(range(320)))
    engine.drain()
    assert engine.gave_its_own_tokens(key)
    assert [step.tokens for step in engine.steps] == [16] * 20 + [1] * 4


def test_a_next_turn_is_cached_though_the_early_pages_of_the_windows_are_gone():
    engine, first = Bare(pages=50, tokens=8, windows=WINDOWS), list(range(102))
    assert cached_tokens(engine, first) == 0
    assert cached_tokens(engine, [*first, *range(200, 210)]) == 100
    assert cached_tokens(engine, [*first[:21], 7]) == 0


def test_a_shared_beginning_is_cached_while_there_is_room():
    engine, system = Bare(pages=200, windows=WINDOWS), list(range(41))
    assert [cached_tokens(engine, [*system, *[user] * 50]) for user in (100, 101)] == [0, 40]


def test_choices_share_the_window_of_one_prefill():
    engine = Bare(windows=WINDOWS)
    key = engine.submit(list(range(50)), n=4)
    engine.drain()
    assert prompt_tokens(engine) == [50, 0, 150] and engine.gave_its_own_tokens(key)


def test_prompts_that_give_back_shared_pages_in_a_full_pool_all_finish():
    for pages in range(most_pages(80, WINDOWS, PAGE, 8), 70):
        engine, system = Bare(pages=pages, tokens=8, windows=WINDOWS), list(range(21))
        cached_tokens(engine, system)
        keys = [engine.submit([*system, *[user] * 40], max_tokens=19) for user in range(100, 104)]
        engine.drain()
        assert all(map(engine.gave_its_own_tokens, keys)) and engine.pool.free == pages


def test_prefills_that_share_pages_do_not_take_turns_at_starting_again():
    windows = 8, 7, 3
    for spare in range(8):
        pages = most_pages(24, windows, PAGE, 1) + spare
        engine = Bare(pages=pages, tokens=1, sequences=1, windows=windows, overlaps=False)
        keys = [engine.submit([1] * 11, [1] * 14, n=4, max_tokens=10) for _ in range(3)]
        engine.drain()
        assert all(map(engine.gave_its_own_tokens, keys))
