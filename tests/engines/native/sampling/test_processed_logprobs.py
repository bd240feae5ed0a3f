"""With `processed_logprobs`, a token has the log-probability that it was drawn with."""

import math
from collections import Counter

import pytest
import torch
from transformers import (
    AutoTokenizer,
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from engines.native.backends.cuda.sampler import CudaSampler
from engines.native.sampling.processed_logprobs import sample_with_logprobs
from engines.native.sampling.sampler import SamplingBatch, sample
from engines.protocol import LOWEST_LOGPROB, Grammar, Sampling
from tests.engines.native.driver import Driver, random_tokens, request
from tests.support.oracle import Oracle

PROMPT = random_tokens(21)
VOCAB = 320
CASES = [
    {"temperature": 1.0},
    {"temperature": 0.6},
    {"temperature": 1.4, "top_k": 3},
    {"temperature": 0.9, "top_p": 0.6},
    {"temperature": 1.0, "min_p": 0.3},
    {"temperature": 0.7, "min_p": 0.05, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.5},
    {"temperature": 0.8, "logit_bias": {7: 4.0}, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    {"temperature": 0.5, "allowed_token_ids": (5, 6, 7, 8), "bad_words": ((5, 6), (8,))},
    {"temperature": 1.0, "logit_bias": {9: 6}, "stop_token_ids": frozenset({9}), "min_tokens": 4},
    {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {11: 2.0}},
    {"temperature": 0, "top_k": 1},
]


@pytest.fixture(scope="module")
def engine(tiny_model, device):
    return Driver(tiny_model, device=device, eos_token_ids=(2,), logprobs_mode="processed_logprobs")


@pytest.fixture(scope="module")
def oracle(tiny_model, tiny_adapters):
    return Oracle(tiny_model, tiny_adapters / "red")


def processors(how, generated):
    """transformers has no presence or frequency penalty, so they are given to it as biases."""
    bias = Counter({(token,): float(value) for token, value in how.logit_bias.items()})
    for token, count in Counter(generated).items():
        bias[token,] -= how.presence_penalty + count * how.frequency_penalty
    chain = LogitsProcessorList([RepetitionPenaltyLogitsProcessor(how.repetition_penalty)])
    if bias:
        chain.append(SequenceBiasLogitsProcessor(dict(bias)))
    if how.bad_words:
        chain.append(NoBadWordsLogitsProcessor([list(word) for word in how.bad_words]))
    if how.min_tokens:
        stops = list(how.stop_token_ids)
        chain.append(MinNewTokensLengthLogitsProcessor(len(PROMPT), how.min_tokens, stops))
    if how.allowed_token_ids:
        others = set(range(VOCAB)) - set(how.allowed_token_ids)
        chain.append(SuppressTokensLogitsProcessor(others))
    chain.append(TemperatureLogitsWarper(how.temperature or 1.0))
    chain.append(MinPLogitsWarper(how.min_p))
    chain.append(TopKLogitsWarper(how.top_k or VOCAB))
    if how.top_p < 1:
        chain.append(TopPLogitsWarper(how.top_p))
    return chain


@torch.no_grad()
def distributions(oracle, how, tokens):
    rows = oracle.model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    for step, logits in enumerate(rows):
        context = torch.tensor([PROMPT + tokens[:step]])
        yield processors(how, tokens[:step])(context, logits[None])[0].log_softmax(0)


def test_every_setting_in_one_batch_matches_transformers(engine, oracle, tiny_adapters):
    red = tiny_adapters / "red"
    scored = [request(PROMPT, red, seeds=(3,), logprobs=5, **case) for case in CASES]
    # A row without log-probabilities comes first, so that the scored rows are not the batch's.
    unscored = request(PROMPT, red, temperature=2.0, top_k=2, logprobs=None)
    first, *answers = engine.run(unscored, *scored)
    assert first.entries == []
    for asked, answer in zip(scored, answers, strict=True):
        expected = distributions(oracle, asked.sampling, answer.tokens)
        for token, entry, row in zip(answer.tokens, answer.entries, expected, strict=True):
            assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3), asked.sampling
            best = row.topk(min(5, int(row.isfinite().sum())))
            assert [token for token, _ in entry.top] == best.indices.tolist()
            assert [value for _, value in entry.top] == pytest.approx(best.values, abs=1e-3)


def test_a_grammar_shares_all_the_mass_among_the_tokens_that_it_allows(
    engine, oracle, tiny_model, tiny_adapters
):
    grammar = Grammar("lark", "start: /[0-2]{2}/")
    answer = engine.one(PROMPT, tiny_adapters / "red", temperature=0.7, guide=grammar, logprobs=5)
    digits = tuple(AutoTokenizer.from_pretrained(tiny_model).convert_tokens_to_ids(list("012")))
    how = Sampling(max_tokens=2, temperature=0.7, allowed_token_ids=digits)
    *written, end = answer.entries
    for entry, row in zip(written, distributions(oracle, how, answer.tokens[:2]), strict=True):
        assert dict(entry.top) == pytest.approx({d: row[d].item() for d in digits}, abs=1e-3)
    assert (end.logprob, end.top) == (0, [(2, 0)])


def test_listed_tokens_are_processed_and_the_prompt_is_not(engine, oracle, tiny_adapters):
    filters = {"temperature": 0.5, "allowed_token_ids": (5, 6)}
    fields = {"logprobs": 3, "logprob_token_ids": (5, 6, 7), "prompt_logprobs": True}
    answer = engine.one(PROMPT, tiny_adapters / "red", max_tokens=1, **filters, **fields)
    listed = dict(answer.entries[0].top)
    assert math.exp(listed[5]) + math.exp(listed[6]) == pytest.approx(1)
    assert listed[7] == LOWEST_LOGPROB
    scores = [entry.logprob for entry in answer.prompt_logprobs]
    assert scores == pytest.approx(oracle.logprobs(PROMPT[:1], PROMPT[1:]), abs=1e-3)


@pytest.mark.parametrize("kernel", [False, True])
def test_each_sampler_reports_the_distribution_that_it_draws_from(kernel):
    device = "cuda" if kernel and torch.cuda.is_available() else "cpu"
    settings = [[1, 0, 1, 0], [0.5, 4, 1, 0], [1.5, 0, 0.7, 0], [2, 12, 0.8, 0.2], [1e-4, 0, 1, 0]]
    logits = torch.randn(len(settings), VOCAB, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(len(settings), device=device)
    batch = SamplingBatch(rows, torch.tensor(settings, device=device), filtered=True)
    sampler = CudaSampler() if kernel else sample
    tokens, logprobs = sample_with_logprobs(sampler, logits.to(device), batch, rows)
    assert tokens.tolist() == sampler(logits.to(device), batch).tolist()
    for row, (temperature, top_k, top_p, min_p) in enumerate(settings):
        filters = {"top_k": top_k, "top_p": float(top_p), "min_p": float(min_p)}
        how = Sampling(max_tokens=1, temperature=float(temperature), **filters)
        expected = processors(how, [])(torch.tensor([PROMPT]), logits[row, None].double())
        found = logprobs[row].cpu().double()
        torch.testing.assert_close(found, expected[0].log_softmax(0), atol=1e-4, rtol=1e-5)
