"""A long reply runs in stretches, which reserve little KV cache and do not show in the answer."""

import asyncio

import pytest

from engines.protocol import Grammar, PromptTokens, Request, Sampling, StepStats
from engines.trtllm import stretches
from engines.trtllm.stretches import LAST_STRETCH, STRETCH, plan_stretches
from tests.engines.contract.harness import PROMPT, collect, running
from tests.engines.trtllm.standin import VERSIONS

CONTEXT = 256
LETTERS = Grammar("lark", "start: /[a-z]{400}/")


def chat(context=CONTEXT, *, open_ended=True, **sampling):
    """A request as the front end makes it for a chat without `max_tokens`."""
    sampling = Sampling(max_tokens=context - len(PROMPT), **sampling)
    return Request(prompts=(PROMPT,), seeds=(1,), sampling=sampling, open_ended=open_ended)


@pytest.fixture(scope="module", params=VERSIONS)
async def engine(request, tiny_model):
    """Its KV cache holds one whole context."""
    options = {"kv_cache_config.max_tokens": CONTEXT, "kv_cache_config.tokens_per_block": 4}
    async with running(request.param, tiny_model, options=options) as harness:
        yield harness


@pytest.fixture
def stretch(monkeypatch):
    """Returns a function that sets the length of a stretch."""
    return lambda tokens: monkeypatch.setattr(stretches, "STRETCH", tokens)


@pytest.fixture
def submitted(engine, monkeypatch):
    """The prompt, parameters and result of each upstream request."""
    calls, generate = [], engine.llm.generate_async

    def recorded(prompt, params, **keywords):
        calls.append((prompt, params, generate(prompt, params, **keywords)))
        return calls[-1][-1]

    monkeypatch.setattr(engine.llm, "generate_async", recorded)
    return calls


async def test_a_crowd_of_chats_without_max_tokens_runs_together(engine, stretch):
    stretch(8)
    ends = {"stop_token_ids": frozenset({7}), "logit_bias": {7: 100.0}, "min_tokens": 12}
    await engine.idle()
    crowd = [engine.engine.generate(chat(**ends)) for _ in range(6)]
    for answer in await asyncio.gather(*map(collect, crowd)):
        assert (answer.tokens.index(7), answer.choices[0].finish_reason) == (12, "stop")
    steps = await engine.events(StepStats)
    assert max(step.sequences for step in steps) == 6
    assert not any(step.preempted for step in steps)
    assert len(await engine.events(PromptTokens)) == 6


async def test_replies_that_outgrow_the_kv_cache_together_all_reach_their_end(engine, stretch):
    stretch(8)
    answer = await engine.ask(list(range(100, 208)), seeds=(1, 2), max_tokens=40, cache_salt="own")
    crowd = [engine.ask(list(range(n, n + 108)), max_tokens=40) for n in (100, 101)]
    first, second = await asyncio.gather(*crowd)
    assert first.tokens == answer.choices[0].tokens == answer.choices[1].tokens
    assert len(first.tokens) == len(second.tokens) == 40


async def test_a_stretch_reuses_the_kv_of_the_one_before(engine, colours, stretch, submitted):
    stretch(8)
    answer = await engine.ask(adapter=colours["red"], max_tokens=20, cache_salt="fresh")
    assert [params.max_tokens for _, params, _ in submitted] == [8, 8, 4]
    assert [len(prompt) - result.cached_tokens for prompt, _, result in submitted] == [12, 4, 4]
    assert (answer.summary.cached_tokens, answer.choices[0].finish_reason) == (0, "length")


@pytest.mark.parametrize(
    "sampling",
    [
        {"logprobs": 0},
        {"presence_penalty": -1.0, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
        *(
            {"stop_token_ids": frozenset({7}), "logit_bias": {7: 100.0}, "min_tokens": least}
            for least in (7, 8, 9)
        ),
    ],
    ids=["logprobs", "penalties", "stop-at-end", "stop-at-start", "stop-inside"],
)
async def test_stretches_change_nothing_in_a_greedy_answer(engine, stretch, sampling):
    [whole] = (await engine.ask(max_tokens=12, **sampling)).choices
    stretch(4)
    [pieced] = (await engine.ask(max_tokens=12, **sampling)).choices
    assert (pieced.tokens, pieced.finish_reason) == (whole.tokens, whole.finish_reason)
    logprobs = [entry.logprob for entry in whole.logprobs]
    assert [entry.logprob for entry in pieced.logprobs] == pytest.approx(
        logprobs, abs=engine.tolerance
    )


async def test_a_seed_gives_the_same_answer_and_each_stretch_new_random_numbers(engine, stretch):
    stretch(4)
    # The tokens are so nearly equally likely that equal random numbers would draw equal ranks.
    biases = {5: 90.0, 6: 60.0, 7: 30.0}
    dice = {"temperature": 1e4, "allowed_token_ids": tuple(biases), "logit_bias": biases}
    chats = [engine.engine.generate(chat(len(PROMPT) + room, **dice)) for room in (16, 10)]
    long, short = await asyncio.gather(*map(collect, chats))
    assert short.tokens == long.tokens[:10]
    assert len({tuple(long.tokens[start : start + 4]) for start in range(0, 16, 4)}) == 4


async def test_a_sampled_reply_with_max_tokens_keeps_its_seeds_tokens(engine, stretch):
    whole = await engine.ask(max_tokens=12, temperature=1.0)
    stretch(4)
    assert (await engine.ask(max_tokens=12, temperature=1.0)).tokens == whole.tokens


async def test_structured_output_is_bounded_only_without_max_tokens_and_says_so(
    engine, stretch, submitted, monkeypatch, caplog
):
    engine.needs("guide")
    stretch(4)
    monkeypatch.setattr(stretches, "LAST_STRETCH", 10)
    assert len((await engine.ask(guide=LETTERS, max_tokens=12)).tokens) == 12
    assert "without max_tokens" not in caplog.text
    [choice] = (await collect(engine.engine.generate(chat(guide=LETTERS)))).choices
    assert (len(choice.tokens), choice.finish_reason) == (10, "length")
    assert "after 10 tokens" in caplog.text and "Set max_tokens" in caplog.text
    assert [params.max_tokens for _, params, _ in submitted] == [12, 10]


async def test_a_prebuilt_engine_goes_on_past_its_longest_prompt(prebuilt, stretch):
    prompt = list(range(100, 210))  # The engine takes prompts of up to 128 tokens.
    async with running("1.2.1", prebuilt) as engine:
        whole = await engine.ask(prompt, max_tokens=30)
        stretch(8)
        assert (await engine.ask(prompt, max_tokens=30)).tokens == whole.tokens


def test_a_chat_may_use_the_whole_context_and_reserves_one_stretch_of_it():
    plan = plan_stretches(chat(1 << 17), len(PROMPT), max_prompt=1 << 17)
    assert plan.max_tokens == (1 << 17) - len(PROMPT)
    assert plan.at(0) == plan.at(STRETCH - 1) == range(STRETCH)
    assert plan.at(plan.max_tokens - 1) == range((1 << 17) - STRETCH, plan.max_tokens)


@pytest.mark.parametrize(
    ("options", "end"),
    [
        ({}, STRETCH + LAST_STRETCH),
        ({"min_tokens": 20_000}, 20_000),
        ({"open_ended": False}, (1 << 17) - len(PROMPT)),
    ],
)
def test_without_chunked_prefill_the_last_stretch_begins_within_the_longest_prompt(options, end):
    plan = plan_stretches(
        chat(1 << 17, temperature=0, **options), len(PROMPT), max_prompt=2 * STRETCH
    )
    assert plan.at(0) == range(STRETCH)
    assert plan.at(STRETCH) == plan.at(end - 1) == range(STRETCH, end)
