"""Mixtures of experts in the engine: adapters of every layout, FP8, and what is refused."""

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from engines.protocol import StartupError
from tests.adapters.folders import rename_keys
from tests.engines.native.driver import Driver, random_tokens, request
from tests.engines.native.lora.test_mixes import mix
from tests.engines.native.models.families import FAMILIES, make_family
from tests.support import experts as layouts
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle, load_base
from tests.support.quantized import quantize_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = random_tokens(40)
BOTH = ["gate_up_proj", "down_proj"]
BY_NAME = {"target_parameters": [], "target_modules": "all-linear"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_family("mixtral", tmp_path_factory.mktemp("mixtral"))


def test_adapters_of_every_layout_share_a_batch_and_answer_as_peft_does(model, device, tmp_path):
    targets = {"target_modules": ["v_proj"], "target_parameters": [*BOTH, "gate.weight"]}
    saved = make_adapter(model, tmp_path / "fused", r=20, **targets)
    old = layouts.rewrite(saved, tmp_path / "old", 4, layouts.per_expert("mixtral"), **BY_NAME)
    rename_keys(old, ".mlp.", ".block_sparse_moe.")
    shared = layouts.rewrite(saved, tmp_path / "shared", 4, layouts.stacked_and_shared, **BY_NAME)
    repeated = layouts.rewrite(saved, tmp_path / "repeated", 4, layouts.fused_and_shared)
    attention = make_adapter(model, tmp_path / "attention", target_modules=["q_proj"])
    cases = [(saved, saved), (old, saved), (shared, repeated), (attention, attention), (None, None)]

    engine = Driver(model, device=device)
    engine.load_adapters([served for served, _ in cases])
    answers = engine.run(*(request(PROMPT, served) for served, _ in cases))
    assert len(engine.steps[0].adapters) == len(cases)
    for answer, (_, same) in zip(answers, cases, strict=True):
        Oracle(model, same).check_greedy(PROMPT, answer.tokens, answer.logprobs)

    halves = replace(request(PROMPT), adapter=mix({shared: 0.25, repeated: 0.75}))
    (mixed,) = engine.run(halves)
    Oracle(model, repeated).check_greedy(PROMPT, mixed.tokens, mixed.logprobs)


def test_a_checkpoint_may_hold_its_experts_fused(model, tmp_path):
    fused = make_family("mixtral", tmp_path)
    load_base(model).save_pretrained(fused, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(fused / "model.safetensors")
    assert Driver(fused).one(PROMPT).logprobs == Driver(model).one(PROMPT).logprobs


@pytest.mark.parametrize("format", ["ct-fp8-channel", "fp8-block"])
def test_fp8_experts_equal_peft_on_the_dequantised_weights(format, device, tmp_path):
    make_family("qwen3_moe", tmp_path / "source")  # This skips a transformers without the family.
    sizes = FAMILIES["qwen3_moe"][2] | {"hidden_size": 256, "moe_intermediate_size": 128}
    source, plain = make_model(tmp_path / "source", "qwen3_moe", **sizes), tmp_path / "plain"
    model = quantize_checkpoint(source, tmp_path / format, format, dequantized_folder=plain)
    adapter = make_adapter(plain, tmp_path / "own", strength=0.02)
    expanded, kept = Driver(model), Driver(model, device=device, keep_quantized=True)
    assert kept.info.weight_bytes < 0.5 * expanded.info.weight_bytes
    for engine in expanded, kept:
        answer = engine.run(request(PROMPT, adapter))[0]
        Oracle(plain, adapter).check_greedy(PROMPT, answer.tokens, answer.logprobs)


def test_experts_are_quantised_at_load_in_fp8_alone(model):
    exact, rounded = Driver(model), Driver(model, quantization="fp8", keep_quantized=True)
    assert rounded.info.weight_bytes < 0.5 * exact.info.weight_bytes
    answer = rounded.one(PROMPT, max_tokens=1)
    expected = Oracle(model).logprobs(PROMPT, answer.tokens)
    assert 1e-4 < abs(answer.logprobs[0] - expected[0]) < 0.3
    with pytest.raises(StartupError, match="experts are served in 16 bits or FP8, and not as NF4"):
        Driver(model, quantization="nf4")


def test_a_checkpoint_that_lacks_an_expert_is_refused(tmp_path):
    file = make_family("mixtral", tmp_path) / "model.safetensors"
    tensors = {name: one for name, one in load_file(file).items() if "experts.3.w1" not in name}
    save_file(tensors, file, metadata={"format": "pt"})
    with pytest.raises(StartupError, match=r"experts\.3\.gate_proj is missing"):
        Driver(tmp_path)
