"""Ranks, `logprob_token_ids` and `allowed_token_ids`, in mixed batches on each device."""

import pytest

from engines.protocol import Grammar, InvalidRequestError
from tests.engines.native.driver import random_tokens, request
from tests.support.oracle import Oracle

PROMPT = random_tokens(21)
EOS = 2


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return Oracle(tiny_model)


def test_prompt_tokens_have_their_true_ranks(engine, tiny_model, tiny_adapters):
    prompt, red = random_tokens(300, seed=5), tiny_adapters / "red"
    ranked, echoed = engine.run(
        request(prompt, red, logprobs=1, prompt_logprobs=True, prompt_top_logprobs=3),
        request(PROMPT, logprobs=1, prompt_logprobs=True),
    )
    rows = Oracle(tiny_model, red).distributions(prompt)[:-1]
    for row, token, entry in zip(rows, prompt[1:], ranked.prompt_logprobs, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert (row > row[token] + 1e-3).sum() < entry.rank <= (row >= row[token] - 1e-3).sum()
        best = [logprob for _, logprob in entry.top]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    unranked = [*ranked.entries, *echoed.prompt_logprobs]
    assert {(entry.rank, len(entry.top)) for entry in unranked} == {(None, 1)}


def test_listed_tokens_replace_the_likeliest_in_their_own_rows(engine, oracle):
    lists = [(319, 0, 7), (), (64,)]
    _, *answers = engine.run(
        request(PROMPT, logprobs=None),
        *(request(PROMPT, logprobs=len(ids) or 2, logprob_token_ids=ids) for ids in lists),
    )
    for ids, answer in zip(lists, answers, strict=True):
        oracle.check_greedy(PROMPT, answer.tokens, answer.logprobs)
        rows = oracle.distributions(PROMPT + answer.tokens)[len(PROMPT) - 1 : -1]
        for row, entry in zip(rows, answer.entries, strict=True):
            tokens = sorted(ids, key=lambda token: -row[token]) or row.topk(2).indices.tolist()
            assert [token for token, _ in entry.top] == tokens
            assert [value for _, value in entry.top] == pytest.approx(
                row[tokens].tolist(), abs=1e-3
            )


def test_allowed_tokens_mask_their_own_rows_with_or_without_a_grammar(engine, oracle, tokenizer):
    three, seven, letter = (tokenizer.encode(c, add_special_tokens=False)[0] for c in "37x")
    digits, allowed = Grammar("lark", "start: /[0-9]{6}/"), [0, 63, 64, 319]
    restricted, guided, free, both, neither = engine.run(
        request(PROMPT, allowed_token_ids=tuple(allowed)),
        request(PROMPT, guide=digits),
        request(PROMPT),
        request(PROMPT, guide=digits, allowed_token_ids=(three, seven, letter, EOS)),
        request(PROMPT, guide=digits, allowed_token_ids=(letter,)),
    )
    rows = oracle.distributions(PROMPT + restricted.tokens)[len(PROMPT) - 1 : -1]
    assert restricted.tokens == [allowed[best] for best in rows[:, allowed].argmax(1)]
    expected = oracle.logprobs(PROMPT, restricted.tokens)
    assert restricted.logprobs == pytest.approx(expected, abs=1e-3)
    assert tokenizer.decode(guided.tokens[:-1]).isdigit()
    oracle.check_greedy(PROMPT, free.tokens, free.logprobs)
    assert set(both.tokens[:6]) <= {three, seven} and both.tokens[6:] == [EOS]
    assert isinstance(neither.error, InvalidRequestError)
