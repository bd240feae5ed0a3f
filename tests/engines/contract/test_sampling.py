import json

import pytest
import torch
from tokenizers import Tokenizer

from engines.protocol import OPT_IN_FEATURES, Guide, InvalidRequestError
from tests.engines.contract.harness import EOS, PROMPT, collect

LONG = [3 + 7 * i % 300 for i in range(200)]


async def test_greedy_tokens_and_logprobs_are_the_models(engine, oracle):
    [choice] = (await engine.ask(logprobs=0)).choices
    assert (len(choice.tokens), len(choice.logprobs), choice.finish_reason) == (8, 8, "length")
    engine.check_greedy(oracle(), PROMPT, choice)


async def test_a_prompt_longer_than_one_step_is_chunked(engine, oracle):
    engine.check_greedy(oracle(), LONG, (await engine.ask(LONG, logprobs=0)).choices[0])


async def test_choices_are_numbered_prompt_by_prompt(engine, oracle):
    prompts = [PROMPT, LONG[:50]]
    answer = await engine.ask(*prompts, seeds=(1, 2))
    assert len(answer.choices) == 4
    for index, choice in enumerate(answer.choices):
        engine.check_greedy(oracle(), prompts[index // 2], choice)


async def test_each_choice_is_replayed_by_its_seed_alone(engine):
    engine.needs("seed")
    seeds = (0, -5, 2**63 - 1, -(2**63) + 1)
    together = await engine.ask(seeds=seeds, temperature=1.0, top_k=4)
    assert len({tuple(choice.tokens) for choice in together.choices}) == len(seeds)
    for seed, choice in zip(seeds, together.choices, strict=True):
        assert (await engine.ask(seeds=[seed], temperature=1.0, top_k=4)).tokens == choice.tokens


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 0.999}], ids=str)
async def test_the_narrowest_filter_is_greedy(engine, oracle, narrow):
    answer = await engine.ask(temperature=1.5, **narrow)
    engine.check_greedy(oracle(), PROMPT, answer.choices[0])


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("others", [(), (0,), (319,)], ids=str)
async def test_a_stop_token_is_the_last_token(engine, others, logprobs):
    free = (await engine.ask()).tokens
    stops = frozenset({free[3], *others})
    [choice] = (await engine.ask(stop_token_ids=stops, logprobs=logprobs)).choices
    assert (choice.tokens, choice.finish_reason) == (free[: free.index(free[3]) + 1], "stop")
    assert len(choice.logprobs) == (0 if logprobs is None else len(choice.tokens))


async def test_the_end_token_stops_nothing_unless_it_is_listed(engine):
    assert (await engine.ask(logit_bias={EOS: 100.0})).tokens == [EOS] * 8


async def test_no_tokens_can_be_asked_for(engine):
    answer = await engine.ask(max_tokens=0, seeds=(1, 2))
    assert [(c.tokens, c.finish_reason) for c in answer.choices] == [([], "length")] * 2


async def test_min_tokens_holds_back_the_stop_token(engine):
    eager = {"logit_bias": {EOS: 100.0}, "stop_token_ids": frozenset({EOS})}
    assert (await engine.ask(min_tokens=3, **eager)).tokens.index(EOS) == 3


async def test_min_tokens_holds_back_every_stop_token(engine):
    eager = {"logit_bias": {EOS: 100.0, 9: 90.0}, "stop_token_ids": frozenset({EOS, 9})}
    tokens = (await engine.ask(min_tokens=8, **eager)).tokens
    assert len(tokens) == 8 and not {EOS, 9} & set(tokens)
    if answer := await engine.ask_or_refused(min_tokens=3, **eager):
        assert answer.tokens[3:] == [EOS]


async def test_logit_bias_touches_only_its_own_request(engine, oracle):
    biased = engine.submit(logit_bias={77: 100.0}, max_tokens=12)
    plain = engine.submit(max_tokens=12)
    assert (await collect(biased)).tokens == [77] * 12
    engine.check_greedy(oracle(), PROMPT, (await collect(plain)).choices[0])


async def test_bad_words_are_never_completed(engine):
    first, second, *_ = (await engine.ask()).tokens
    assert first not in (await engine.ask(bad_words=((first,),))).tokens
    if answer := await engine.ask_or_refused(bad_words=((first, second),)):
        assert answer.tokens[0] == first and answer.tokens[1] != second


@pytest.mark.parametrize(
    ("presence", "frequency", "repetition"), [(-2.0, 0, 1), (0, -1.5, 1), (0, 0, 0.3)]
)
async def test_penalties_follow_their_formulas(engine, oracle, presence, frequency, repetition):
    answer = await engine.ask(
        presence_penalty=presence, frequency_penalty=frequency, repetition_penalty=repetition
    )
    assert answer.tokens != (await engine.ask()).tokens
    rows = oracle().model(torch.tensor([PROMPT + answer.tokens])).logits[0].detach()
    for step, token in enumerate(answer.tokens):
        logits, written = rows[len(PROMPT) - 1 + step], answer.tokens[:step]
        for seen in {*PROMPT, *written}:
            logits[seen] *= repetition if logits[seen] < 0 else 1 / repetition
            logits[seen] -= presence * (seen in written) + frequency * written.count(seen)
        assert logits.max() - logits[token] <= engine.tolerance / repetition


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.0, "top_p": 0.3},
        {"temperature": 0.5},
        {"presence_penalty": -2.0},
        {"logit_bias": {77: 5.0}},
        {"allowed_token_ids": (7, 77)},
    ],
    ids=str,
)
async def test_logprobs_are_the_models_own_or_are_refused(engine, oracle, sampling):
    if answer := await engine.ask_or_refused(logprobs=0, **sampling):
        reported = [entry.logprob for entry in answer.choices[0].logprobs]
        expected = oracle().logprobs(PROMPT, answer.tokens)
        assert reported == pytest.approx(expected, abs=engine.tolerance)


async def test_top_logprobs_list_the_likeliest_tokens_first(engine, oracle):
    engine.needs("top_logprobs")
    [choice] = (await engine.ask(logprobs=3, temperature=1.0)).choices
    rows = oracle().distributions(PROMPT + choice.tokens)[len(PROMPT) - 1 : -1]
    for row, entry in zip(rows, choice.logprobs, strict=True):
        ids, values = zip(*entry.top, strict=True)
        assert values == pytest.approx(row.topk(3).values.tolist(), abs=engine.tolerance)
        assert values == pytest.approx(row[list(ids)].tolist(), abs=engine.tolerance)


async def test_a_prompt_is_scored_or_the_feature_is_declared_unsupported(engine, oracle):
    answer = await engine.ask_or_refused(max_tokens=0, logprobs=0, prompt_logprobs=True)
    assert (answer is None) == ("prompt_logprobs" in engine.engine.info.unsupported)
    if answer:
        reported = [entry.logprob for entry in answer.choices[0].prompt_logprobs]
        expected = oracle().logprobs(PROMPT[:1], PROMPT[1:])
        assert reported == pytest.approx(expected, abs=engine.tolerance)


async def test_each_opt_in_feature_is_listed_or_has_a_reason(engine):
    info = engine.engine.info
    assert OPT_IN_FEATURES - info.opted_in == OPT_IN_FEATURES & info.unsupported.keys()


async def test_only_allowed_tokens_are_sampled_and_only_in_their_own_request(engine, oracle):
    engine.needs("allowed_token_ids")
    allowed = [0, 63, 64, 200, 319]
    restricted, plain = engine.submit(allowed_token_ids=tuple(allowed)), engine.submit()
    tokens = (await collect(restricted)).tokens
    rows = oracle().distributions(PROMPT + tokens)[len(PROMPT) - 1 : -1, allowed]
    chosen = rows[range(8), [allowed.index(token) for token in tokens]]
    assert (rows.max(-1).values - chosen).max() <= engine.tolerance
    engine.check_greedy(oracle(), PROMPT, (await collect(plain)).choices[0])
    hot = await engine.ask(allowed_token_ids=(5, 6), temperature=2.0, seeds=range(4))
    assert {token for choice in hot.choices for token in choice.tokens} == {5, 6}


async def test_biases_and_bans_apply_among_the_allowed_tokens(engine):
    engine.needs("allowed_token_ids")
    biased = {"allowed_token_ids": (5, 6, 7), "logit_bias": {9: 100.0, 5: 90.0, 6: 60.0}}
    assert (await engine.ask(bad_words=((5,),), **biased)).tokens == [6] * 8
    with pytest.raises(InvalidRequestError, match="ban"):
        await engine.ask(allowed_token_ids=(5,), bad_words=((5,),))


async def test_listed_tokens_are_the_alternatives_or_are_refused(engine, oracle):
    answer = await engine.ask_or_refused(logprobs=3, logprob_token_ids=(300, 4, 77))
    assert (answer is None) == ("logprob_token_ids" in engine.engine.info.unsupported)
    if answer:
        rows = oracle().distributions(PROMPT + answer.tokens)[len(PROMPT) - 1 : -1]
        for row, entry in zip(rows, answer.choices[0].logprobs, strict=True):
            expected = {token: row[token].item() for token in (300, 4, 77)}
            assert dict(entry.top) == pytest.approx(expected, abs=engine.tolerance)


async def test_a_prompt_is_ranked_or_the_feature_is_declared_unsupported(engine, oracle):
    answer = await engine.ask_or_refused(max_tokens=1, prompt_logprobs=True, prompt_top_logprobs=2)
    assert (answer is None) == ("prompt_top_logprobs" in engine.engine.info.unsupported)
    if answer:
        rows, entries = oracle().distributions(PROMPT)[:-1], answer.choices[0].prompt_logprobs
        for row, token, entry in zip(rows, PROMPT[1:], entries, strict=True):
            margins = row - row[token]
            assert (margins > engine.tolerance).sum() < entry.rank
            assert entry.rank <= (margins >= -engine.tolerance).sum()
            assert len(entry.top) == 2


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.mark.parametrize(
    "guide",
    [Guide("json_schema", json.dumps(SCHEMA)), Guide("lark", f"start: %json {json.dumps(SCHEMA)}")],
    ids=["schema", "lark"],
)
async def test_a_guide_shapes_every_choice(engine, model, guide):
    engine.needs("guide")
    stops = frozenset({EOS})
    answer = await engine.ask(
        guide=guide, seeds=(1, 2), temperature=1.0, max_tokens=40, stop_token_ids=stops
    )
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    for choice in answer.choices:
        assert choice.finish_reason == "stop"
        assert json.loads(tokenizer.decode(choice.tokens)) in ({"ok": True}, {"ok": False})


async def test_a_regex_that_forces_gigabytes_midway_is_followed_token_by_token(engine, model):
    engine.needs("guide")
    answer = await engine.ask(guide=Guide("lark", "start: /[12]((x{1000}){1000}){1000}/"))
    text = Tokenizer.from_file(str(model / "tokenizer.json")).decode(answer.tokens)
    assert text in ("1xxxxxxx", "2xxxxxxx")


@pytest.mark.parametrize(
    "guide", [Guide("json_schema", '{"type": "nonsense"}'), Guide("lark", "start: missing")]
)
async def test_a_bad_guide_fails_only_its_own_request(engine, guide):
    with pytest.raises(InvalidRequestError):
        await engine.ask(guide=guide, stop_token_ids=frozenset({EOS}))
    assert len((await engine.ask()).tokens) == 8
