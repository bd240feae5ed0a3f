"""With `deterministic`, a seeded request gives the same bits however it is batched."""

import pytest

from tests.engines.native.driver import HAS_C_KERNELS, Driver, random_tokens, request
from tests.engines.native.models.families import HYBRID_MOE, make_family
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle
from tests.support.quantized import quantize_checkpoint

SAMPLED = {"temperature": 1.0, "top_p": 0.95, "seeds": (11,), "max_tokens": 70, "logprobs": 3}
PROMPT = random_tokens(123)
WIDE_HYBRID = {"linear_key_head_dim": 128, "linear_value_head_dim": 64, "head_dim": 256}
WIDE_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 16}
WIDE_HYBRID |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}


def bits(answers):
    return [(answer.tokens, answer.entries) for answer in answers]


@pytest.fixture
def use_fixture(request):
    return request.getfixturevalue


@pytest.mark.parametrize(
    ("family", "device", "dtype"),
    [
        ("qwen3", "cpu", "bfloat16"),
        ("qwen3", "cpu", "float32"),
        ("gemma3_text", "cpu", "float32"),
        ("qwen3", "cpu, reference ops", "float32"),
        ("qwen3_5_moe_text", "cpu", "float32"),
        pytest.param("qwen3_5_moe_text", "cuda", "bfloat16", marks=pytest.mark.gpu),
        pytest.param("qwen3", "cuda", "bfloat16", marks=pytest.mark.gpu),
        pytest.param("qwen3", "cuda", "float16", marks=pytest.mark.gpu),
        pytest.param("gemma3_text", "cuda", "bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_tokens_and_logprobs_are_bit_equal_whatever_shares_the_batch(
    family, device, dtype, tmp_path, use_fixture
):
    needs_flag = not (HAS_C_KERNELS and (family, device, dtype) == ("qwen3", "cpu", "float32"))
    if device == "cpu, reference ops":
        device = "cpu"
        use_fixture("reference_ops")
    sizes = {"hidden_size": 200, "intermediate_size": 1100, "head_dim": 32, "vocab_size": 323}
    if device == "cuda":
        sizes |= {
            "hidden_size": 1024,
            "intermediate_size": 4864,
            "head_dim": 128,
            "vocab_size": 4096,
        }
    targets = ["q_proj", "v_proj", "up_proj", "down_proj", "lm_head"]
    if family == "qwen3_5_moe_text":
        make_family("qwen3_5_moe", tmp_path / "model")  # This skips a transformers without it.
        sizes = HYBRID_MOE | sizes | (WIDE_HYBRID if device == "cuda" else {})
        targets += ["in_proj_qkv", "in_proj_a"]
    model = make_model(tmp_path / "model", family, initializer_range=0.04, **sizes)
    own = make_adapter(model, tmp_path / "own", r=20, target_modules=targets, strength=0.02)
    others = [None, *(make_adapter(model, tmp_path / str(r), seed=r, r=r) for r in (3, 8, 40))]
    flags = {"device": device, "dtype": dtype, "deterministic": needs_flag}
    subjects = [request(PROMPT, own, **SAMPLED), request(PROMPT, **SAMPLED)]
    crowd = [
        request(random_tokens(1 + 5 * i % 67, seed=i), others[i % 4], max_tokens=1 + i)
        for i in range(62)
    ]

    engine = Driver(model, **flags)
    engine.load_adapters([own, *others])
    alone = [engine.run(subject)[0] for subject in subjects]
    tolerance = 1e-3 if dtype == "float32" else 0.2
    expected = Oracle(model, own).logprobs(PROMPT, alone[0].tokens)
    errors = sorted(abs(ours - one) for ours, one in zip(alone[0].logprobs, expected, strict=True))
    # Rounding sends a few tokens to other experts.
    assert errors[len(errors) // 2 if "moe" in family else -1] < tolerance

    cached = engine.run(*subjects)
    assert all(answer.summary.cached_tokens for answer in cached)
    assert bits(cached) == bits(alone)

    salted = [request(PROMPT, adapter, cache_salt="cold", **SAMPLED) for adapter in (own, None)]
    among = engine.run(*crowd[:40], *salted, *crowd[40:])[40:42]
    assert among[0].summary.max_requests > 50
    assert bits(among) == bits(alone)

    # Small chunks, and so little KV that the newest requests are preempted after they have begun.
    token_bytes = 2 * 2 * 2 * sizes["head_dim"] * (4 if dtype == "float32" else 2)
    memory = 448 * token_bytes
    if slots := engine.info.state_slots:  # Only one of this model's layers has KV.
        memory = memory // 2 + 3 * engine.info.state_bytes // slots
        flags["max_model_len"] = 448
    engine = Driver(model, max_num_batched_tokens=37, kv_cache_memory=memory, **flags)
    assert engine.info.deterministic, engine.info.not_deterministic_because
    engine.load_adapters([own])
    elder = request(random_tokens(50, seed=1), max_tokens=300)
    preempted = engine.run(elder, *subjects)[1:]
    assert sum(step.tokens for step in engine.steps) > 349 + 2 * (123 + 69)
    assert bits(preempted) == bits(alone)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "flags"),
    [
        (None, {}),
        (None, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("fp8-block", {}),
        ("awq", {"deterministic": True}),
        ("nf4", {"deterministic": True}),
    ],
)
def test_a_long_prompt_gives_the_same_bits_on_a_gpu_however_it_is_cut(format, flags, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4864, "head_dim": 128, "vocab_size": 4096}
    model = make_model(
        tmp_path / "model", "qwen2", initializer_range=0.04, max_position_embeddings=8192, **sizes
    )
    adapter = make_adapter(model, tmp_path / "own", r=20, strength=0.02)
    if format:
        model = quantize_checkpoint(model, tmp_path / format, format)
    engine = Driver(model, device="cuda", dtype="bfloat16", kv_cache_memory=2**28, **flags)
    assert engine.info.deterministic, engine.info.not_deterministic_because
    engine.load_adapters([adapter])

    def subjects(salt):
        prompt = random_tokens(5000)
        return [request(prompt, own, cache_salt=salt, **SAMPLED) for own in (adapter, None)]

    alone = [engine.run(subject)[0] for subject in subjects("alone")]
    for size in 7, 40, 150:
        crowd = [
            request(random_tokens(1 + 37 * i % 300, seed=i), adapter, max_tokens=1 + i % 90)
            for i in range(size)
        ]
        among = engine.run(*crowd, *subjects(f"among {size}"))[-2:]
        assert bits(among) == bits(alone)
