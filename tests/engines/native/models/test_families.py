"""Every family answers as transformers + PEFT do, with adapters in shared, chunked batches.

In float32 on the CPU the greedy tokens are the same. In bfloat16 on a GPU the log-probabilities are
within twice PEFT's own error.
"""

import re

import pytest
import torch
from transformers import AutoTokenizer

from engines.checkpoint import resolve_checkpoint
from engines.native.models.config import read_spec
from tests.engines.native.driver import Driver, random_tokens, request
from tests.engines.native.models.families import FAMILIES, ROPE_BOUNDARY, make_family
from tests.support.models import make_adapter
from tests.support.oracle import Oracle
from tests.support.server import ROOT

# The first prompt passes LongRoPE's boundary while it generates, and the last one starts past it.
# They begin alike, so a prefix cache that ignored the boundary would share their pages.
LONG = random_tokens(150)
PROMPTS = [LONG[: ROPE_BOUNDARY - 3], random_tokens(5, seed=1), random_tokens(90, seed=2), LONG]
PYTHIA = "EleutherAI/pythia-70m"
TEXT = "The lighthouse keeper climbed the stairs each evening and counted the ships. " * 5


def run_cold_and_cached(engine, prompts, adapters):
    engine.load_adapters(adapters)
    requests = [request(p, a, logprobs=20) for p, a in zip(prompts, adapters, strict=True)]
    cold = engine.run(*requests)
    assert max(len(step.adapters) for step in engine.steps) == len(set(adapters))
    assert max(step.tokens for step in engine.steps) < len(prompts[-1])
    cached = engine.run(*requests)
    assert cached[-1].summary.cached_tokens
    return list(zip(cold, cached, strict=True))


def check_float32(model, adapter, prompt, answers, tolerance=1e-3):
    best = Oracle(model, adapter).generating(prompt, answers[0].tokens).max(1)
    for answer in answers:
        assert answer.tokens == best.indices.tolist()
        assert answer.logprobs == pytest.approx(best.values.tolist(), abs=tolerance)
    if adapter:
        base = Oracle(model).logprobs(prompt, answers[0].tokens)
        assert answers[0].logprobs != pytest.approx(base, abs=0.02)


def bfloat16_errors(model, adapter, prompt, answers, device):
    """Return two rows of errors against float32: ours, and PEFT's in bfloat16."""
    exact = Oracle(model, adapter, device=device)
    rounded = Oracle(model, adapter, dtype=torch.bfloat16, device=device)
    errors = []
    for answer in answers:
        ids, ours = torch.tensor([entry.top for entry in answer.entries]).unbind(2)
        truth, pefts = (
            oracle.generating(prompt, answer.tokens).gather(1, ids.long())
            for oracle in (exact, rounded)
        )
        errors.append(torch.stack([ours - truth, pefts - truth]).abs().flatten(1))
    return torch.cat(errors, dim=1)


def check_family(name, folder, device, dtype, **flags):
    model = make_family(name, folder / "model")
    eight, three = make_adapter(model, folder / "8"), make_adapter(model, folder / "3", r=3, seed=1)
    adapters = [eight, None, three, eight]
    engine = Driver(model, device=device, dtype=dtype, max_num_batched_tokens=48, **flags)
    assert engine.info.model_impl == flags.get("model_impl", FAMILIES[name][0])
    assert engine.info.cuda_graphs is (True if device == "cuda" else None)
    cases = list(
        zip(adapters, PROMPTS, run_cold_and_cached(engine, PROMPTS, adapters), strict=True)
    )
    if dtype == "float32":
        for case in cases:
            check_float32(model, *case)
    else:
        errors = torch.cat([bfloat16_errors(model, *case, device) for case in cases], dim=1)
        # Rounding sends a few tokens to other experts, which would decide a mean by chance.
        ours, pefts = errors.median(dim=1).values if read_spec(model).experts else errors.mean(1)
        print(f"{name}: {ours / pefts:.2f} of PEFT's own error")
        assert ours <= 2 * pefts


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers(name, device, tmp_path):
    check_family(name, tmp_path, device, "bfloat16" if device == "cuda" else "float32")


@pytest.mark.parametrize(
    "name", ["dynamic RoPE", "qwen3", "gemma3 with vision", "mistral small", "qwen3_5_moe"]
)
def test_a_fused_family_matches_on_the_transformers_decoder_too(name, device, tmp_path):
    check_family(name, tmp_path, device, "float32", model_impl="transformers")


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gpt2", "qwen3_5_moe"])
def test_a_family_matches_in_the_devices_other_dtype(name, device, tmp_path):
    check_family(name, tmp_path, device, "float32" if device == "cuda" else "bfloat16")


# Pythia's logits are near 1,000, so float32 itself rounds them by about 1e-3 over a forward pass.
@pytest.mark.parametrize(("name", "tolerance"), [("openai-community/gpt2", 1e-3), (PYTHIA, 5e-3)])
def test_trained_weights_match(name, tolerance, tmp_path):
    model = resolve_checkpoint(name)
    adapters = [
        make_adapter(model, tmp_path / "8", strength=0.02),
        None,
        make_adapter(model, tmp_path / "3", r=3, seed=1, strength=0.02),
    ]
    tokens = AutoTokenizer.from_pretrained(model).encode(TEXT)
    prompts = [tokens[:21], tokens[:5], tokens[:50]]
    answers = run_cold_and_cached(Driver(model, max_num_batched_tokens=32), prompts, adapters)
    for case in zip(adapters, prompts, answers, strict=True):
        check_float32(model, *case, tolerance)


def test_pythia_is_served_in_its_own_float16_where_transformers_attention_overflows():
    model = resolve_checkpoint(PYTHIA)
    prompt = AutoTokenizer.from_pretrained(model).encode(TEXT)[:20]
    answer = Driver(model, dtype="float16").one(prompt, max_tokens=2)
    assert answer.tokens == Oracle(model).greedy(prompt, 2)


def test_the_manuals_table_names_each_tested_family_with_its_decoder():
    page = (ROOT / "docs" / "models.md").read_text()
    rows = re.findall(r"^\| .+ \| (`.+`) \| (fused|transformers) \|$", page, re.MULTILINE)
    listed = {name: decoder for names, decoder in rows for name in re.findall(r"`(\w+)`", names)}
    # A family's first entry is its usual config.
    assert listed == {kind: decoder for decoder, kind, _ in reversed(FAMILIES.values())}
