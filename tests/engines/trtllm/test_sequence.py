"""A paused choice goes on as if it had not been paused, or says that it cannot."""

import asyncio
from types import SimpleNamespace

import pytest

from engines.protocol import EngineError, Grammar, PromptTokens, StepStats
from engines.trtllm import sequence, stretches
from engines.trtllm.pausing import NEVER
from engines.trtllm.sequence import REPLAY_TRIES, Sequence
from engines.trtllm.stretches import Stretches
from tests.engines.contract.harness import PROMPT, running
from tests.engines.trtllm.standin import VERSIONS
from tests.support.oracle import Oracle

SAMPLED = {"top_k": 0, "max_tokens": 100, "min_tokens": 0}
GUIDED = SAMPLED | {"guided_decoding": {}}


def make_choice(params, *, seeded=True):
    plan = Stretches(params["max_tokens"], resumable=0 if "guided_decoding" in params else 1000)
    return Sequence(PROMPT, params, 5, plan, seeded=seeded)


@pytest.fixture(scope="module", params=VERSIONS)
async def engine(request, tiny_model):
    async with running(request.param, tiny_model) as harness:
        yield harness


@pytest.fixture
def pausing(monkeypatch):
    """Returns a function. Once it is called, each choice is asked to pause in every turn."""
    turns, has_caught_up = [], Sequence.has_caught_up

    def asked_to_pause(self, output):
        if len(output.token_ids) == 2:
            turns.append(self)
            self.pause(urgent=False)
        return has_caught_up(self, output)

    def start():
        monkeypatch.setattr(sequence, "TURN", 0)
        monkeypatch.setattr(Sequence, "has_caught_up", asked_to_pause)
        return turns

    return start


@pytest.mark.parametrize(
    "sampling",
    [
        {"logprobs": 0},
        {"presence_penalty": -1.0, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
        {"stop_token_ids": frozenset({7}), "logit_bias": {7: 100.0}, "min_tokens": 9},
        {"temperature": 1.0, "logprobs": 0},
        {"temperature": 1.0, "guide": Grammar("lark", "start: /[a-z]{60}/")},
    ],
    ids=["logprobs", "penalties", "min_tokens", "sampled", "grammar"],
)
async def test_pauses_change_nothing_in_the_answer(engine, colours, pausing, sampling):
    engine.needs("guide" if "guide" in sampling else "seed")
    request = {"adapter": colours["red"], "seeds": (1, 2), "max_tokens": 14, **sampling}
    alone = await engine.ask(**request)
    turns = pausing()
    paused = await engine.ask(**request)
    assert len(turns) >= 6
    for got, expected in zip(paused.choices, alone.choices, strict=True):
        assert (got.tokens, got.finish_reason) == (expected.tokens, expected.finish_reason)
        logprobs = [entry.logprob for entry in expected.logprobs]
        assert [entry.logprob for entry in got.logprobs] == pytest.approx(logprobs, abs=1e-4)


async def test_pauses_keep_a_seeds_tokens_in_every_stretch(engine, pausing, monkeypatch, caplog):
    monkeypatch.setattr(stretches, "STRETCH", 6)
    request = {"temperature": 1.0, "frequency_penalty": 0.5, "max_tokens": 16}
    alone = await engine.ask(**request)
    turns = pausing()
    assert (await engine.ask(**request)).tokens == alone.tokens
    assert len(turns) > 3 and "could not be replayed" not in caplog.text


async def test_pauses_are_reported_and_the_prompt_is_counted_once(engine, pausing):
    await engine.idle()
    pausing()
    answer = await engine.ask(list(range(100, 131)), max_tokens=8)
    assert answer.summary.cached_tokens == 0
    assert await engine.events(PromptTokens) == [PromptTokens(computed=31)]
    assert sum(step.preempted for step in await engine.events(StepStats)) == 3


async def test_a_prompt_that_could_not_be_submitted_again_is_replayed(tiny_model, pausing):
    limits = {"max_num_batched_tokens": 32, "options": {"enable_chunked_prefill": False}}
    async with running("1.2.1", tiny_model, **limits) as engine:
        alone = await engine.ask(list(range(100, 131)))
        turns = pausing()
        assert (await engine.ask(list(range(100, 131)))).tokens == alone.tokens
        assert len(turns) > 1


@pytest.fixture
def unfaithful(engine, monkeypatch):
    """Makes the executor draw other tokens in each turn, as rounding can."""
    generate, offsets = engine.llm.generate_async, iter(range(0, 10**6, 1000))

    def with_another_seed(prompt, params, **keywords):
        params.seed = (params.seed + next(offsets)) % 2**63
        return generate(prompt, params, **keywords)

    monkeypatch.setattr(engine.llm, "generate_async", with_another_seed)


async def test_a_replay_that_differs_continues_from_what_was_sent(
    engine, tiny_model, pausing, unfaithful, caplog
):
    pausing()
    [choice] = (await engine.ask(temperature=1.0, max_tokens=8, logprobs=0)).choices
    rows = Oracle(tiny_model).distributions([*PROMPT, *choice.tokens])[len(PROMPT) - 1 : -1]
    expected = rows[range(8), choice.tokens].tolist()
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=1e-3)
    assert caplog.text.count("its seed will not reproduce it") == 1


async def test_a_grammar_whose_replays_differ_fails_alone(engine, pausing, unfaithful):
    engine.needs("guide")
    pausing()
    guide = Grammar("lark", "start: /[a-z]{60}/")
    bystander = asyncio.create_task(engine.ask())
    with pytest.raises(EngineError, match="could not reproduce"):
        await engine.ask(temperature=1.0, guide=guide)
    assert len((await bystander).tokens) == 8


def after_a_pause(params, *, seeded=True):
    choice = make_choice(params, seeded=seeded)
    choice.begin_turn()
    choice.tokens += [1, 2, 3]
    choice.end_turn()
    return choice


def test_a_replay_is_interrupted_only_for_a_newcomer_and_not_for_ever():
    choice = after_a_pause(SAMPLED)
    for _ in range(REPLAY_TRIES):
        assert choice.begin_turn() == (PROMPT, SAMPLED | {"seed": 5})
        assert not choice.has_caught_up(SimpleNamespace(token_ids=[1], finish_reason=None))
        choice.pause(urgent=False)
        assert not choice.must_stop
        choice.pause(urgent=True)
        assert choice.must_stop
        choice.end_turn()
    prompt, params = choice.begin_turn()
    assert (prompt, params["max_tokens"]) == ([*PROMPT, 1, 2, 3], 97) and params["seed"] != 5


def test_a_pause_replays_only_its_own_stretch(monkeypatch):
    monkeypatch.setattr(stretches, "STRETCH", 2)
    prompt, params = after_a_pause(SAMPLED).begin_turn()
    assert (prompt, params["max_tokens"]) == ([*PROMPT, 1, 2], 2)


async def test_two_places_do_not_hide_that_a_build_ignores_seeds(tiny_model):
    async with running("1.3.0rc26", tiny_model, max_num_seqs=2) as engine:
        assert "seed" in engine.engine.info.unsupported


def test_a_build_that_ignores_seeds_never_replays_a_sampled_choice(monkeypatch):
    monkeypatch.setattr(sequence, "TURN", 0)
    assert after_a_pause(SAMPLED, seeded=False).begin_turn()[0] == [*PROMPT, 1, 2, 3]
    guided = make_choice(GUIDED, seeded=False)
    guided.begin_turn()
    assert guided.pause_cost(urgent=True) == NEVER


def test_greedy_choices_are_paused_first_and_grammars_last(monkeypatch):
    monkeypatch.setattr(sequence, "TURN", 0)
    costs = []
    for params in (SAMPLED | {"top_k": 1}, SAMPLED, GUIDED):
        choice = make_choice(params)
        choice.begin_turn()
        costs.append(choice.pause_cost(urgent=True))
    assert costs[0] < costs[1] < costs[2] < NEVER
