import asyncio
import time
from statistics import mean

from engines.protocol import PromptTokens, StepStats
from tests.engines.contract.harness import collect, until


def fresh_prompt(start):
    return [start] + [3 + 13 * i % 300 for i in range(199)]


async def test_concurrent_requests_share_steps(engine):
    await engine.idle()
    await asyncio.gather(*(engine.ask(max_tokens=30) for _ in range(4)))
    steps = await engine.events(StepStats)
    assert mean(step.requests for step in steps) > 3
    assert all(step.requests == step.sequences and step.seconds > 0 for step in steps)


async def test_steps_take_no_longer_than_the_request_that_they_serve(engine):
    await engine.idle()
    began = time.monotonic()
    await engine.ask(max_tokens=30)
    took = time.monotonic() - began
    # The first step is left out, since an engine may not know when its idle time ended.
    _, *steps = await engine.events(StepStats)
    assert 0 < sum(step.seconds for step in steps) < 1.25 * took


async def test_serial_requests_have_a_ratio_of_one_whatever_n(engine):
    await engine.idle()
    for n in (1, 8, 1, 8):
        await engine.ask(seeds=range(n), temperature=1.0)
    steps = await engine.events(StepStats)
    assert max(step.sequences for step in steps) == 8
    assert {step.requests for step in steps} == {1}


async def test_choices_share_the_work_on_their_prompt(engine):
    await engine.idle()
    await engine.ask(fresh_prompt(10), seeds=range(8), temperature=1.0, max_tokens=2)
    counts = await engine.events(PromptTokens)
    computed, shared = sum(c.computed for c in counts), sum(c.shared for c in counts)
    assert computed + shared == 8 * 200
    assert 200 <= computed < 200 + 7 * 32  # At most the last, partial block is repeated.


async def test_a_repeated_prompt_is_cached_unless_its_salt_differs(engine):
    prompt = fresh_prompt(11)
    # These are as long as the API allows, and differ only at the end.
    first, other = "é" * 1023 + "a", "é" * 1023 + "b"
    salts = (first, first, other, None)
    answers = [await engine.ask(prompt, cache_salt=salt, max_tokens=1) for salt in salts]
    cold, warm, salted, unsalted = (answer.summary.cached_tokens for answer in answers)
    assert cold == salted == unsalted == 0
    assert 150 < warm <= 200


async def test_stopping_one_choice_leaves_the_other(engine):
    generation = engine.submit(seeds=(1, 2), max_tokens=300)
    await until(lambda: engine.engine.load.running)
    generation.stop(0)
    stopped, other = (await collect(generation)).choices
    assert len(stopped.tokens) < 300
    assert (len(other.tokens), other.finish_reason) == (300, "length")


async def test_closing_a_generation_ends_its_work(engine):
    await engine.idle()
    generation = engine.submit(seeds=(1, 2), max_tokens=1000)
    await anext(aiter(generation))
    generation.close()
    generation.close()
    await until(lambda: not engine.engine.load.running)
    assert len(await engine.events(StepStats)) < 1000
    assert engine.engine.load.kv_usage == 0


async def test_a_generation_that_nobody_reads_holds_nobody_up(engine):
    unread = engine.submit(max_tokens=20)
    assert len((await engine.ask(max_tokens=25)).tokens) == 25
    assert len((await collect(unread)).tokens) == 20
