"""Six adapters and the base model in one batch answer as transformers + PEFT do.

On the CPU: real weights in float32. On a GPU: random weights in bfloat16, held to PEFT's own error.
"""

from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoTokenizer

from engines.checkpoint import resolve_checkpoint
from tests.adapters.variants import TOKENS, VARIANTS
from tests.engines.native.driver import Driver, random_tokens, request
from tests.engines.native.models.families import make_family
from tests.support.models import REAL_MODEL, make_adapter, make_model
from tests.support.oracle import Oracle

ADAPTERS = [
    {"r": 1, "lora_alpha": 4},
    {"r": 8, "target_modules": ["q_proj", "v_proj"], "lora_alpha": 64},
    {"r": 16, "use_rslora": True, "lora_alpha": 4},
    {"r": 20, "rank_pattern": {"down_proj": 3}, "alpha_pattern": {"k_proj": 40}},
    {"r": 64, "target_modules": ["gate_proj", "o_proj"], "lora_alpha": 64},
    {"r": 4, "target_modules": ["k_proj", "up_proj"], "use_dora": True},
]
KINDS = ("rank", "rslora", "dora", "lora-", "saved-", "all-bias", "biases", "tokens", "first")
"""The variants whose maths differ; the rest differ in how the files are written."""
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, counted the ships on the horizon and "
    "wrote their names in a green book. One night in November a ship appeared that had no name, and"
)


def make_adapters(model, folder, strength):
    return [None] + [
        make_adapter(model, folder / str(seed), seed=seed, strength=strength, **options)
        for seed, options in enumerate(ADAPTERS)
    ]


def run_every_way(model, adapters, prompt, tokens, page_bytes, **flags):
    """The answers by adapter: in one batch, from the prefix cache, chunked, and preempted."""
    requests = [request(prompt, adapter, max_tokens=tokens, logprobs=20) for adapter in adapters]
    engine = Driver(model, max_num_batched_tokens=1024, **flags)
    engine.load_adapters(adapters)
    ways = [engine.run(*requests)]
    assert {len(step.adapters) for step in engine.steps} == {7}
    assert engine.prompt_tokens("cached") == 0  # no adapter takes another's KV
    ways.append(engine.run(*requests))
    assert all(answer.summary.cached_tokens for answer in ways[-1])

    page = 64 if flags.get("device") == "cuda" else 16
    room = 7 * -(-len(prompt) // page) * page_bytes * page  # for the prompts, but not their growth
    engine = Driver(model, max_num_batched_tokens=29, kv_cache_memory=room, **flags)
    engine.load_adapters(adapters)
    ways.append(engine.run(*requests))
    assert any("tokens" in step.blocked for step in engine.steps)
    recomputed = sum(step.tokens for step in engine.steps) - 7 * (len(prompt) + tokens - 1)
    assert recomputed > 0
    return list(zip(*ways, strict=True))


def test_real_weights_match_in_float32(tmp_path):
    model = Path(resolve_checkpoint(REAL_MODEL))
    adapters = make_adapters(model, tmp_path, strength=0.02)
    prompt = AutoTokenizer.from_pretrained(model).encode(TEXT)[:30]
    results = run_every_way(model, adapters, prompt, 10, page_bytes=30 * 2 * 3 * 64 * 4)
    for adapter, (first, *others) in zip(adapters, results, strict=True):
        Oracle(model, adapter).check_greedy(prompt, first.tokens, first.logprobs)
        for other in others:
            assert other.tokens == first.tokens
            assert other.logprobs == pytest.approx(first.logprobs, abs=2e-4)
        assert not adapter or first.logprobs != pytest.approx(results[0][0].logprobs, abs=0.05)


def errors(model, adapter, prompt, answers, device):
    """Mean errors in log-probabilities against float32: ours, and PEFT's in bfloat16."""
    exact = Oracle(model, adapter, device=device)
    rounded = Oracle(model, adapter, dtype=torch.bfloat16, device=device)
    for answer in answers:
        ids, values = torch.tensor([entry.top for entry in answer.entries]).unbind(2)
        truth, peft = (
            oracle.distributions(prompt + answer.tokens)[len(prompt) - 1 : -1].gather(1, ids.long())
            for oracle in (exact, rounded)
        )
        yield float((values - truth).abs().mean()), float((peft - truth).abs().mean())


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_bfloat16_is_within_twice_pefts_own_error(device, family, tmp_path):
    sizes = {"hidden_size": 896, "intermediate_size": 2432, "num_attention_heads": 7}
    sizes |= {"num_key_value_heads": 1, "head_dim": 128, "initializer_range": 0.03}
    if device == "cpu":
        sizes |= {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.06}
    model = make_model(tmp_path / "model", family, **sizes)
    adapters, prompt = make_adapters(model, tmp_path, strength=0.03), random_tokens(126)
    results = run_every_way(model, adapters, prompt, 48, 1024, device=device, dtype="bfloat16")
    for adapter, answers in zip(adapters, results, strict=True):
        assert not adapter or answers[0].logprobs != pytest.approx(results[0][0].logprobs, abs=0.05)
        for ours, pefts in errors(model, adapter, prompt, answers, device):
            print(f"{adapter and adapter.name}: ours {ours:.4f}, PEFT's {pefts:.4f}")
            assert ours <= 2 * pefts


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize(
    ("family", "config", "model_impl"),
    [
        ("qwen3", {"attention_bias": True}, "fused"),
        ("llama", {"tie_word_embeddings": True}, "fused"),
        ("gemma3_text", {"tie_word_embeddings": True, "attention_bias": True}, "fused"),
        ("gemma3_text", {"tie_word_embeddings": True, "attention_bias": True}, "transformers"),
        ("stablelm", {"use_qkv_bias": True}, "transformers"),
    ],
)
def test_every_kind_of_adapter_matches_in_one_batch(device, family, config, model_impl, tmp_path):
    """On the GPU and on the reference ops. tests/adapters does this for the CPU's kernels."""
    if family == "stablelm" and transformers.__version__.startswith("4."):
        pytest.skip("StableLM has the attention interface only from transformers 5 on")
    model, prompt = make_model(tmp_path / "model", family, **config), random_tokens(9) + TOKENS
    kinds = [name for name in VARIANTS if name.startswith(KINDS) and "-as-" not in name]
    references = [VARIANTS[name](model, tmp_path / name) for name in kinds]
    engine = Driver(model, device=device, model_impl=model_impl)
    engine.load_adapters(tmp_path / name for name in kinds)
    base, *answers = engine.run(request(prompt), *(request(prompt, tmp_path / k) for k in kinds))
    assert max(len(step.adapters) for step in engine.steps) == len(kinds) + 1
    for reference, answer in zip(references, answers, strict=True):
        Oracle(model, reference).check_greedy(prompt, answer.tokens, answer.logprobs)
    assert sum(answer.logprobs != base.logprobs for answer in answers) >= len(kinds) - 2


@pytest.mark.parametrize(
    ("name", "embedding", "head", "norm"),
    [
        ("gpt2", "wte", "lm_head", "ln_1"),
        ("gpt_neox", "embed_in", "embed_out", "input_layernorm"),
        ("phi", "embed_tokens", "lm_head", "q_layernorm"),
        ("phi3", "embed_tokens", "lm_head", "norm"),
        ("gemma4 with vision", "embed_tokens", "lm_head", "k_norm"),
    ],
)
def test_every_kind_of_adapter_matches_whatever_the_modules_are_called(
    device, name, embedding, head, norm, tmp_path
):
    model, prompt = make_family(name, tmp_path / "model"), random_tokens(9) + TOKENS
    kinds = [
        {"use_dora": True, "bias": "all"},
        {"lora_bias": True},
        {"target_modules": [embedding, head], "use_dora": True},
        {"modules_to_save": [embedding, head, norm]},
        {"trainable_token_indices": TOKENS},
    ]
    adapters = [make_adapter(model, tmp_path / str(i), **kind) for i, kind in enumerate(kinds)]
    engine = Driver(model, device=device)
    engine.load_adapters(adapters)
    base, *answers = engine.run(request(prompt), *(request(prompt, one) for one in adapters))
    assert len(engine.steps[0].adapters) == len(kinds) + 1
    for adapter, answer in zip(adapters, answers, strict=True):
        Oracle(model, adapter).check_greedy(prompt, answer.tokens, answer.logprobs)
        assert answer.logprobs != pytest.approx(base.logprobs, abs=0.01)


def test_the_transformers_decoder_resumes_after_preemption(device, tmp_path):
    model, prompt = make_family("gemma2", tmp_path / "model"), random_tokens(126)
    adapters = make_adapters(model, tmp_path, strength=0.05)
    results = run_every_way(model, adapters, prompt, 48, 320, device=device)
    for adapter, answers in zip(adapters, results, strict=True):
        for answer in answers:
            Oracle(model, adapter).check_greedy(prompt, answer.tokens, answer.logprobs)


def test_adapters_of_many_sizes_take_turns_in_a_small_budget(device, tiny_model, tmp_path):
    ranks = [2, 30, 5, 17, 9, 24, 3, 12]
    adapters = [make_adapter(tiny_model, tmp_path / str(r), seed=r, r=r) for r in ranks]
    engine = Driver(tiny_model, device=device, adapter_memory=420_000, adapter_host_memory=700_000)
    order = torch.randint(len(ranks), (60,), generator=torch.Generator().manual_seed(0)).tolist()
    prompt = random_tokens(12)
    requests = [request(prompt, adapters[a], max_tokens=2 + i % 7) for i, a in enumerate(order)]
    answers = [answer for i in range(0, 60, 6) for answer in engine.run(*requests[i : i + 6])]
    assert {answer.summary.adapter_source for answer in answers} == {"disk", "host", "device"}
    oracles = [Oracle(tiny_model, adapter) for adapter in adapters]
    for index, answer in zip(order, answers, strict=True):
        oracles[index].check_greedy(prompt, answer.tokens, answer.logprobs)
    assert engine.load.device_bytes <= 420_000 and engine.load.host_bytes <= 700_000
