"""Every format answers as transformers + PEFT do on its dequantised weights."""

import pytest
import torch
from safetensors.torch import load_file

from engines.native.weights.merged import SplitWeight
from tests.engines.native.driver import HAS_C_KERNELS, Driver
from tests.engines.native.models.families import make_family
from tests.engines.native.models.test_checkpoints import copy_with, renamed
from tests.engines.native.quantization.checks import (
    PROMPT,
    both_decoders,
    check_answers,
    held_bytes,
    mean_error,
    read_weights,
    settings_of,
    weights_of,
)
from tests.support.models import make_adapter, make_model
from tests.support.oracle import load_base
from tests.support.quantized import FORMATS, quantize_checkpoint

Q = "model.layers.0.self_attn.q_proj"


def write(source, folder, name, **options):
    plain = folder / "plain"
    model = quantize_checkpoint(source, folder / name, name, dequantized_folder=plain, **options)
    return model, plain


@both_decoders
@pytest.mark.parametrize("name", FORMATS)
def test_lora_and_dora_equal_peft_on_the_dequantised_weights(quantized, adapters, name, model_impl):
    model, plain = quantized(name)
    engine = Driver(model, model_impl=model_impl)
    assert engine.info.quantization and engine.info.weights_expanded
    check_answers(engine, plain, adapters)


@both_decoders
@pytest.mark.parametrize("name", ["ct-fp8-channel", "fp8-block", "awq", "gptq-desc-act", "nf4"])
def test_weights_can_stay_quantised_and_are_budgeted_so(quantized, adapters, name, model_impl):
    model, plain = quantized(name)
    engine = Driver(model, model_impl=model_impl, keep_quantized=True)
    check_answers(engine, plain, adapters)
    assert not engine.info.weights_expanded
    assert all(linear.weight.kind != "dense" for linear in weights_of(engine).linears)
    # The budget also counts norms and biases, and an order for each of q, k and v.
    assert held_bytes(engine) <= engine.info.weight_bytes < 1.02 * held_bytes(engine)


@pytest.mark.parametrize("name", FORMATS)
def test_sizes_that_no_group_or_block_divides_are_read_exactly(tiny_model, tmp_path, name, device):
    model, plain = write(tiny_model, tmp_path, name)
    expected = load_file(plain / "model.safetensors")
    for module, weight in read_weights(model, device=device).items():
        torch.testing.assert_close(weight.dequantize().cpu(), expected[f"{module}.weight"])
        tensors = [field for field in vars(weight).values() if isinstance(field, torch.Tensor)]
        assert all(one.is_contiguous() and one.device.type == device for one in tensors)
        if "fp8" in name:
            has_arithmetic = device == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
            weight_only = name in ("ct-fp8-weight-only", "modelopt-fp8-block")
            assert weight.quantizes_inputs == (has_arithmetic and not weight_only)


@both_decoders
@pytest.mark.parametrize("keep_quantized", [False, True])
def test_each_module_can_have_a_format_of_its_own(
    original, adapters, tmp_path, model_impl, keep_quantized
):
    """q and the head have 4 bits, k and up are FP8, and the rest are not quantised."""
    first, plain = write(original, tmp_path / "first", "ct-w4a16", modules="q_proj|lm_head")
    second, plain = write(plain, tmp_path / "second", "ct-fp8-tensor", modules="k_proj|up_proj")

    def with_fp8(tensors):
        fp8 = load_file(second / "model.safetensors")
        return tensors | {name: fp8[name] for name in fp8 if "k_proj" in name or "up_proj" in name}

    groups = {one.name: settings_of(one)["config_groups"]["group_0"] for one in (first, second)}
    settings = settings_of(first) | {"format": "mixed-precision", "config_groups": groups}
    model = copy_with(first, tmp_path / "mixed", with_fp8, quantization_config=settings)
    engine = Driver(model, model_impl=model_impl, keep_quantized=keep_quantized)
    check_answers(engine, plain, adapters)
    if keep_quantized and model_impl == "fused":
        assert isinstance(weights_of(engine).linears[0].weight, SplitWeight)


@both_decoders
def test_a_quantised_head_is_expanded_once_and_budgeted_so(original, tmp_path, model_impl):
    model, plain = write(original, tmp_path, "gptq", modules="proj|lm_head")
    options = {"target_modules": ["q_proj", "lm_head"], "strength": 0.02, "use_dora": True}
    adapter = make_adapter(plain, tmp_path / "adapter", **options)
    engine = Driver(model, model_impl=model_impl, keep_quantized=True)
    assert weights_of(engine).head.weight.kind == "dense"
    assert held_bytes(engine) <= engine.info.weight_bytes < 1.02 * held_bytes(engine)
    check_answers(engine, plain, [None, adapter])


@both_decoders
@pytest.mark.parametrize("modules", ["proj", "proj|embed_tokens"])
def test_a_tied_model_is_served(tmp_path, modules, model_impl):
    tied = make_model(tmp_path / "tied", tie_word_embeddings=True)
    model, plain = write(tied, tmp_path, "ct-w4a16", modules=modules)
    check_answers(Driver(model, model_impl=model_impl, keep_quantized=True), plain)


@pytest.mark.parametrize(
    ("family", "name", "modules"),
    [
        ("gpt2", "gptq", r"\.h\."),
        ("gpt2", "nf4-double", r"\.h\."),
        ("gpt_neox", "awq", r"\.layers\.|embed_out|lm_head"),
        ("phi3", "fp8-block", "proj"),
        ("gemma4", "nf4", "proj|gate"),
    ],
)
def test_other_families_are_served(tmp_path, family, name, modules):
    source = make_family(family, tmp_path / "source")
    model, plain = write(source, tmp_path, name, modules=modules)
    adapter = make_adapter(source, tmp_path / "adapter", use_dora=True)
    check_answers(Driver(model, keep_quantized=True), plain, [None, adapter])


@both_decoders
@pytest.mark.parametrize("family", ["gemma3 with vision", "mistral small"])
def test_a_vision_checkpoint_is_served_under_either_prefix(tmp_path, family, model_impl):
    model, plain = write(make_family(family, tmp_path / "source"), tmp_path, "gptq")
    assert any("vision" in n and "qweight" in n for n in load_file(model / "model.safetensors"))
    old = ("language_model.model.", "language_model.lm_head.")
    new = ("model.language_model.", "lm_head.")
    for index, pairs in enumerate([zip(new, old, strict=True), zip(old, new, strict=True)]):
        moved = copy_with(model, tmp_path / str(index), renamed(*pairs))
        check_answers(Driver(moved, model_impl=model_impl, keep_quantized=True), plain)


def test_the_biases_of_zeros_that_autogptq_writes_are_left_out(quantized, tmp_path):
    model, plain = quantized("gptq")
    bias = {"model.layers.0.mlp.down_proj.bias": torch.zeros(256)}
    check_answers(Driver(copy_with(model, tmp_path / "model", lambda found: found | bias)), plain)


def test_gptq_can_give_some_modules_another_group_size(quantized, tmp_path):
    (model, _), (other, plain) = quantized("gptq"), quantized("gptq-channel")
    theirs = {n: one for n, one in load_file(other / "model.safetensors").items() if Q in n}
    overrides = {"+:.*q_proj": {"group_size": -1}, "-:lm_head": {}}
    settings = settings_of(model) | {"dynamic": overrides}
    mixed = copy_with(model, tmp_path / "model", lambda t: t | theirs, quantization_config=settings)
    weights = read_weights(mixed)
    assert weights[Q].dequantize().equal(load_file(plain / "model.safetensors")[f"{Q}.weight"])
    assert weights[Q.replace("q_proj", "k_proj")].group_size == 128


def test_a_gptq_zero_point_of_0_survives_version_1(original, tmp_path):
    def positive_rows(tensors):
        tensors[f"{Q}.weight"][::3].abs_()
        return tensors

    source = copy_with(original, tmp_path / "source", positive_rows)
    model, plain = write(source, tmp_path, "gptq-desc-act")
    weight = read_weights(model)[Q]
    assert (weight.zeros == 0).any()
    assert weight.dequantize().equal(load_file(plain / "model.safetensors")[f"{Q}.weight"])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_a_block_scale_can_be_an_exponent(quantized, tmp_path, dtype):
    scales = {f"{Q}.weight_scale_inv": torch.full((2, 2), 120, dtype=torch.uint8).view(dtype)}
    model = copy_with(quantized("fp8-block")[0], tmp_path / "model", lambda found: found | scales)
    assert read_weights(model)[Q].scales.equal(torch.full((2, 2), 2.0**-7))


@both_decoders
@pytest.mark.parametrize("name", ["ct-fp8-channel", "gptq-channel", "nf4"])
def test_the_files_may_change_once_the_engine_has_started(tiny_model, tmp_path, name, model_impl):
    model, plain = write(tiny_model, tmp_path, name)
    engine = Driver(model, model_impl=model_impl, keep_quantized=True)
    with (model / "model.safetensors").open("r+b") as file:
        file.write(bytes((model / "model.safetensors").stat().st_size))
    check_answers(engine, plain)


@pytest.mark.skipif(not HAS_C_KERNELS, reason="needs the C kernels")
def test_the_c_kernels_serve_expanded_weights(quantized):
    linears = weights_of(Driver(quantized("awq")[0])).linears
    assert {linear.weight.kind for linear in linears} == {("panels", torch.float32)}


@both_decoders
@pytest.mark.parametrize(
    ("name", "dtype"), [("awq", "float16"), ("gptq", "bfloat16"), ("fp8-block", "bfloat16")]
)
def test_16_bit_activations_stay_near_peft(quantized, adapters, name, dtype, model_impl):
    model, plain = quantized(name)
    engine = Driver(model, model_impl=model_impl, dtype=dtype, keep_quantized=True)
    for adapter in adapters:
        assert mean_error(engine.one(PROMPT, adapter), plain, adapter) < 0.02


def test_the_proof_allows_for_activations_in_fp8(quantized, monkeypatch):
    monkeypatch.setattr("engines.native.quantization.fp8.has_fp8_arithmetic", lambda _: True)
    model, _ = quantized("ct-fp8-channel")
    engine = Driver(model, model_impl="transformers", dtype="bfloat16", keep_quantized=True)
    assert all(linear.weight.quantizes_inputs for linear in weights_of(engine).linears)


@both_decoders
@pytest.mark.parametrize("keep_quantized", [False, True])
@pytest.mark.parametrize("method", ["fp8", "nf4"])
def test_quantising_at_load_leaves_the_embedding_and_the_head(
    original, adapters, tmp_path, method, keep_quantized, model_impl
):
    plain, weights = load_base(original), read_weights(original, quantization=method)
    assert len(weights) == 14
    for name, weight in weights.items():
        stored = plain.get_submodule(name).weight
        error = (weight.dequantize() - stored).norm() / stored.norm()
        assert 0.02 < error < {"fp8": 0.03, "nf4": 0.1}[method]
        stored.data = weight.dequantize()
    plain.save_pretrained(tmp_path)
    flags = {"model_impl": model_impl, "keep_quantized": keep_quantized}
    engine = Driver(original, quantization=method, **flags)
    assert method.upper() in engine.info.quantization
    check_answers(engine, tmp_path, adapters)


def test_the_flag_changes_nothing_on_a_checkpoint_of_its_family(original, tmp_path):
    model, plain = write(original, tmp_path, "fp8-block", modules="mlp")
    check_answers(Driver(model, quantization="fp8"), plain)
