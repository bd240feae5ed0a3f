"""Other schemes are refused from the config alone, and damaged tensors by their names."""

import json
import math
import re

import pytest
import torch

from engines.native.models.config import read_spec
from engines.protocol import StartupError
from tests.engines.native.driver import Driver
from tests.engines.native.models.test_checkpoints import copy_with
from tests.engines.native.models.test_refusals import refusal

Q = "model.layers.0.self_attn.q_proj"
FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}


def compressed(layout, weights, activations=None, **more):
    groups = {"group_0": {"weights": weights, "input_activations": activations}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups} | more


def config_only(model, folder, settings):
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"bits": 4}, "no quant_method"),
        ("awq", "Cannot read quantization_config"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "[64, 64]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "awq", "version": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 3}, "3 bits"),
        ({"quant_method": "awq", "group_size": 0}, "group_size=0"),
        ({"quant_method": "awq", "group_size": "wide"}, "$.group_size"),
        ({"quant_method": "gptq", "bits": 8}, "8 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "marlin"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "int16"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "hadamard"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8"),
        ({"load_in_4bit": True}, "fp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {Q: {"quant_algo": "W4A8_AWQ"}}},
            "W4A8_AWQ",
        ),
        (compressed("int-quantized", {"num_bits": 8}, {"num_bits": 8}), "INT8 weights"),
        (compressed("pack-quantized", INT4 | {"num_bits": 8}), "INT8 weights"),
        (compressed("pack-quantized", INT4, FP8), "FP8 activations"),
        (compressed("nvfp4-pack-quantized", FP8 | {"num_bits": 4}), "nvfp4"),
        (compressed("mxfp8-quantized", FP8 | {"group_size": 32}), "mxfp8"),
        (compressed("marlin-24", INT4), "marlin-24"),
        (compressed("float-quantized", FP8 | {"strategy": "block"}), "by block of None"),
        (compressed("pack-quantized", INT4, transform_config={"config_groups": {}}), "transform"),
        (compressed("float-quantized", FP8, sparsity_config={"format": "sparse-24"}), "sparse-24"),
    ],
)
def test_another_scheme_is_refused_by_name_before_the_weights(
    tiny_model, tmp_path, settings, named
):
    message = refusal(config_only(tiny_model, tmp_path, settings))
    assert named in message and "\n" not in message
    assert read_spec(str(tmp_path)).modules == read_spec(str(tiny_model)).modules


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"quantization": {"quant_algo": "INT8_SQ"}}', "INT8_SQ"),
        ('\ufeff{"quantization": {"quant_algo": "INT8_SQ"}}\r\n', "INT8_SQ"),
        ("{", "hf_quant_config.json"),
        ("[]", "hf_quant_config.json"),
    ],
)
def test_modelopts_own_file_is_checked(tiny_model, tmp_path, text, named):
    (tmp_path / "hf_quant_config.json").write_text(text, encoding="utf-8")
    assert named in refusal(config_only(tiny_model, tmp_path, None))


@pytest.mark.parametrize(("name", "flag"), [("awq", "fp8"), ("fp8-block", "nf4"), ("gptq", "nf4")])
def test_the_flag_cannot_quantise_twice(quantized, name, flag):
    assert "quantised already" in refusal(quantized(name)[0], quantization=flag)


SCALES = [
    ("fp8-block", "weight_scale_inv"),
    ("ct-fp8-channel", "weight_scale"),
    ("modelopt-fp8-tensor", "weight_scale"),
    ("awq", "scales"),
    ("gptq", "scales"),
    ("ct-w4a16", "weight_scale"),
    ("nf4", "weight.absmax"),
    ("nf4", "weight.quant_map"),
    ("nf4-double", "weight.nested_absmax"),
]
OTHERS = [
    ("awq", "qzeros"),
    ("gptq", "qzeros"),
    ("gptq-desc-act", "g_idx"),
    ("ct-w4a16", "weight_shape"),
    ("ct-w4a16-asymmetric", "weight_zero_point"),
    ("ct-w4a16-g-idx", "weight_g_idx"),
]


def check_refused(model, folder, part, change, words):
    """`change` takes a tensor of the first q_proj, and returns another one or None."""

    def damage(tensors):
        changed = change(tensors.pop(f"{Q}.{part}", None))
        return tensors if changed is None else tensors | {f"{Q}.{part}": changed}

    with pytest.raises(StartupError, match=words):
        Driver(copy_with(model, folder, damage))


@pytest.mark.parametrize(("name", "part"), SCALES + OTHERS)
def test_a_missing_or_misshapen_tensor_is_named(quantized, tmp_path, name, part):
    model, named = quantized(name)[0], re.escape(f"{Q}.{part.removesuffix('_inv')}")
    check_refused(model, tmp_path / "missing", part, lambda _: None, f"{named} is missing")
    words = rf"{named}\w* is \(.*but should be \("
    check_refused(model, tmp_path / "misshapen", part, lambda one: one.new_ones(3, 5), words)


@pytest.mark.parametrize(("name", "part"), SCALES)
def test_a_scale_that_is_not_finite_is_named(quantized, tmp_path, name, part):
    def spoil(scales):
        scales.view(-1)[-1] = math.nan
        return scales

    check_refused(quantized(name)[0], tmp_path / "model", part, spoil, f"{Q}.{part} is not finite")


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("gptq", "g_idx", torch.zeros_like, "does not put 128 inputs in each group"),
        ("gptq", "qweight", lambda one: one[:, :128], r"q_proj.weight .*(128, 256|another shape)"),
        ("awq", "qweight", lambda one: one.short(), "qweight is torch.int16"),
        ("awq", "qweight", lambda one: None, "q_proj.* should be absent|is missing"),
        ("nf4", "weight", lambda one: one[1:], "bytes, which is wrong"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda one: one[1:], "is damaged"),
        ("fp8-tensor", "weight", lambda one: one.to(torch.float8_e5m2), "e5m2"),
        ("fp8-tensor", "weight", lambda one: one.float(), "should be absent"),
        ("ct-fp8-tensor", "weight_zero_point", lambda _: torch.ones(1), "should be zero"),
        ("modelopt-fp8-tensor", "pre_quant_scale", lambda _: torch.ones(256), "should be absent"),
        ("gptq", "bias", lambda one: one[1:], "q_proj.bias"),
    ],
)
def test_other_damage_is_refused(quantized, tmp_path, name, part, change, words):
    check_refused(quantized(name)[0], tmp_path / "model", part, change, words)


def test_a_bias_that_the_model_lacks_is_refused_unless_it_is_zero(quantized, tmp_path):
    bias = {"model.layers.0.mlp.down_proj.bias": torch.ones(256)}
    with pytest.raises(StartupError, match=r"down_proj\.bias should be absent"):
        Driver(copy_with(quantized("gptq")[0], tmp_path / "model", lambda found: found | bias))


def test_a_scale_between_two_modules_is_refused(quantized, tmp_path):
    """AutoAWQ divides the activation's output by this in families such as StarCoder2."""
    scales = {"model.layers.0.mlp.act.scales": torch.full((384,), 2.0)}
    with pytest.raises(StartupError, match=r"mlp\.act\.scales should be absent"):
        Driver(copy_with(quantized("awq")[0], tmp_path / "model", lambda found: found | scales))


def test_quantised_tensors_without_a_config_are_refused(quantized, tmp_path):
    with pytest.raises(StartupError, match=r"config does not name .*qweight is torch\.int32"):
        Driver(copy_with(quantized("awq")[0], tmp_path / "model", quantization_config=None))
