"""Activated LoRA against PEFT, and the pages that it shares with the base model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adapters.formats import read_adapter
from adapters.formats.peft import write_peft
from engines.native.scheduling.activation import NEVER, adapted_from
from tests.adapters.folders import shape_of, train
from tests.engines.native.driver import Driver, random_tokens, request
from tests.support.oracle import Oracle

CALL = [1, 7, 1]
TEXT = random_tokens(150, seed=5)
PROMPTS = {
    "inside a page": [*TEXT[:70], *CALL, 9],
    "at a page's start": [*TEXT[:64], *CALL, *TEXT[:40]],
    "first": [*CALL, *TEXT[:20]],
    "twice": [*TEXT[:5], *CALL, *TEXT[:30], *CALL],
    "never": TEXT[:40],
}


@pytest.fixture(scope="module")
def activated(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("activated")
    options = [{}, {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}]
    return [
        train(tiny_model, folder / str(seed), seed=seed, alora_invocation_tokens=CALL, **own)
        for seed, own in enumerate(options)
    ]


def check(oracle, prompt, answer):
    """Compare with PEFT's own `generate`, which looks for the invocation in the prompt alone."""
    output = oracle.model.generate(
        input_ids=torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=len(answer.tokens),
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits).log_softmax(-1).max(-1)
    assert answer.tokens == best.indices.tolist()
    assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


def test_it_answers_as_peft_does_beside_other_adapters(
    engine, tiny_model, tiny_adapters, activated
):
    folders = [*activated, tiny_adapters / "green", None]
    engine.load_adapters(folders)
    cases = [(folder, prompt) for prompt in PROMPTS.values() for folder in folders]
    answers = engine.run(*(request(prompt, folder, max_tokens=4) for folder, prompt in cases))
    assert max(len(step.adapters) for step in engine.steps) == len(folders)
    oracles = {folder: Oracle(tiny_model, folder) for folder in folders}
    for (folder, prompt), answer in zip(cases, answers, strict=True):
        check(oracles[folder], prompt, answer)


def test_the_prompt_is_scored_as_peft_scores_it(engine, tiny_model, activated):
    prompt = PROMPTS["at a page's start"]
    answer = engine.one(prompt, activated[0], max_tokens=0, prompt_logprobs=True)
    expected = Oracle(tiny_model, activated[0]).logprobs(prompt[:1], prompt[1:])
    assert [entry.logprob for entry in answer.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
    assert [step.sequences for step in engine.steps] == [1]


def test_only_pages_before_the_invocation_are_shared(engine, tiny_model, activated):
    prompt = [*TEXT[:128], *CALL, *TEXT[:130]]

    def cached(prompt, folder):
        answer = engine.one(prompt, folder, max_tokens=2, cache_salt="shared pages")
        check(Oracle(tiny_model, folder), prompt, answer)
        return answer.summary.cached_tokens

    assert cached(prompt, activated[0]) == 0
    assert cached(prompt, activated[1]) == 128
    assert cached(prompt, None) == 128
    assert cached(prompt, activated[0]) == 256
    # A later invocation makes the first one base text, which the base model has just computed.
    assert cached([*prompt, *CALL], activated[1]) == 256


def test_it_survives_small_chunks_forks_and_preemption(tiny_model, activated, device):
    driver = Driver(
        tiny_model,
        device=device,
        max_num_batched_tokens=24,
        max_model_len=128,
        kv_cache_memory=128 * 512,
    )
    prompts = [[*random_tokens(20 + seed, seed), *CALL] for seed in range(3)]
    answers = driver.run(*(request(p, activated[0], seeds=(0, 1), max_tokens=24) for p in prompts))
    assert sum(step.preempted for step in driver.steps)
    oracle = Oracle(tiny_model, activated[0])
    for prompt, answer in zip(prompts, answers, strict=True):
        for choice in answer.choices:
            check(oracle, prompt, choice)


def test_the_invocation_is_part_of_the_adapter(tiny_model, activated, tmp_path):
    shape = shape_of(tiny_model)
    adapter = read_adapter(activated[0], shape)
    write_peft(adapter, tmp_path / "copy", shape)
    assert read_adapter(tmp_path / "copy", shape).info == adapter.info
    plain = read_adapter(train(tiny_model, tmp_path / "plain", seed=0), shape)
    assert plain.info.digest != adapter.info.digest


@given(st.lists(st.integers(0, 2)), st.lists(st.integers(0, 2), min_size=1, max_size=3))
def test_the_last_invocation_is_found(prompt, call):
    starts = [at for at in range(len(prompt)) if prompt[at : at + len(call)] == call]
    assert adapted_from(prompt, call) == max(starts, default=NEVER)
