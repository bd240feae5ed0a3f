"""Qwen3.5 in the engine: its recurrent state under choices, preemption and the prefix cache."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engines.protocol import StartupError
from tests.engines.native.driver import Driver, random_tokens, request
from tests.engines.native.models.families import make_family
from tests.support.models import make_adapter
from tests.support.oracle import Oracle
from tests.support.quantized import quantize_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = random_tokens(150)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It is saved as the published ones are: with a vision tower and a draft head."""
    folder = make_family("qwen3_5 with vision", tmp_path_factory.mktemp("hybrid"))
    tensors = load_file(folder / "model.safetensors")
    tensors["mtp.layers.0.mlp.up_proj.weight"] = torch.zeros(160, 64)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
    return make_adapter(model, tmp_path_factory.mktemp("linear"), target_modules=targets)


@pytest.fixture(scope="module")
def hybrid(model, device):
    return Driver(model, device=device, max_num_batched_tokens=64)


def test_a_chats_next_turn_goes_on_from_a_snapshot(hybrid, model, adapter):
    (first,) = hybrid.run(request(PROMPT, adapter))
    longer = [*PROMPT, *first.tokens, *random_tokens(30, seed=1)]
    (second,) = hybrid.run(request(longer, adapter))
    assert len(PROMPT) - hybrid.info.kv_page_tokens < second.summary.cached_tokens < len(PROMPT)
    Oracle(model, adapter).check_greedy(longer, second.tokens, second.logprobs)


def sampled(adapter):
    return request(PROMPT[:40], adapter, seeds=tuple(range(6)), temperature=1.0, max_tokens=12)


def test_choices_go_their_own_ways_and_repeat_when_they_are_preempted(hybrid, model, adapter):
    (roomy,) = hybrid.run(sampled(adapter))
    assert len({tuple(choice.tokens) for choice in roomy.choices}) == 6
    for choice in roomy.choices:
        expected = Oracle(model, adapter).logprobs(PROMPT[:40], choice.tokens)
        assert choice.logprobs == pytest.approx(expected, abs=1e-3)

    small = Driver(model, kv_cache_memory=45_000, max_model_len=64)
    (crowded,) = small.run(sampled(adapter))
    assert small.info.state_slots < 6 and any(step.preempted for step in small.steps)
    assert [one.tokens for one in crowded.choices] == [one.tokens for one in roomy.choices]


def test_an_activated_lora_carries_the_state_over_to_its_adapted_rows(hybrid, model, tmp_path):
    targets = {"target_modules": ["in_proj_qkv", "q_proj"]}
    folder = make_adapter(model, tmp_path, alora_invocation_tokens=PROMPT[20:23], **targets)
    (answer,) = hybrid.run(request(PROMPT[:40], folder))
    Oracle(model, folder).check_greedy(PROMPT[:40], answer.tokens, answer.logprobs)


def test_state_and_pages_share_the_budget_of_the_kv_cache(model):
    info = Driver(model, kv_cache_memory=2**18, max_model_len=256).info
    slot = 2 * 4 * (4 * (2 * 24 + 32) + 2 * 4 + 4 * 8 * 12)
    assert info.state_bytes == info.state_slots * slot
    assert 2**17 - slot < info.state_bytes <= 2**17
    assert 0.95 * 2**18 < info.state_bytes + info.kv_cache_bytes <= 2**18
    # A context that nobody has asked for gives way, so that several sequences can run.
    unbounded = Driver(model, kv_cache_memory=2**18).info
    assert unbounded.state_slots == info.state_slots and unbounded.max_model_len < 1024


def test_an_fp8_cache_takes_the_scales_of_the_layers_that_attend(device, tmp_path):
    file = make_family("qwen3_5", tmp_path) / "model.safetensors"
    expected = Oracle(tmp_path).logprobs(PROMPT, [5])
    errors = []
    for scale in 0.05, 1e-4:  # With the second, nearly every key and value is too large for FP8.
        scales = {f"model.layers.1.self_attn.{kind}_scale": torch.tensor(scale) for kind in "kv"}
        save_file(load_file(file) | scales, file, metadata={"format": "pt"})
        engine = Driver(tmp_path, device=device, kv_cache_dtype="fp8")
        answer = engine.one([*PROMPT, 5], max_tokens=0, prompt_logprobs=True)
        errors.append(abs(answer.prompt_logprobs[-1].logprob - expected[0]))
    assert 0 < errors[0] < 0.05 < errors[1]
    with pytest.raises(StartupError, match="Leave out --kv-cache-dtype fp8"):
        Driver(tmp_path, kv_cache_dtype="fp8", model_impl="transformers")


def test_projections_in_4_bits_are_merged_and_equal_peft_on_the_dequantised_weights(tmp_path):
    source, plain = make_family("qwen3_5", tmp_path / "source"), tmp_path / "plain"
    model = quantize_checkpoint(source, tmp_path / "nf4", "nf4", dequantized_folder=plain)
    adapter = make_adapter(plain, tmp_path / "own", strength=0.02)
    answer = Driver(model, keep_quantized=True).one(PROMPT[:30], adapter)
    Oracle(plain, adapter).check_greedy(PROMPT[:30], answer.tokens, answer.logprobs)
