"""The formats' own libraries agree with our readers, so these do not just match our writers."""

from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from engines.native.quantization.at_load import ToNf4
from engines.native.quantization.stored import StoredModule
from tests.engines.native.models.families import make_family
from tests.engines.native.quantization.checks import read_weights, settings_of
from tests.support.oracle import load_base

# TensorRT-LLM's pinned environment lacks these.
bitsandbytes = pytest.importorskip("bitsandbytes")
compressed_tensors = pytest.importorskip("compressed_tensors")
convert = pytest.importorskip("compressed_tensors.entrypoints.convert")


def check_equal(folder, theirs, tolerance=1e-6):
    for name, weight in read_weights(folder).items():
        expected = theirs[f"{name}.weight"].float()
        torch.testing.assert_close(weight.dequantize(), expected, rtol=tolerance, atol=0)


def dequantized_by_compressed_tensors(folder):
    config = compressed_tensors.QuantizationConfig.model_validate(settings_of(folder))
    (scheme,) = config.config_groups.values()
    compressor = compressed_tensors.BaseCompressor.get_value_from_registry(config.format)
    modules = defaultdict(dict)
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, part = name.rpartition(".")
        # The converters keep ModelOpt's flat scales, and give block scales transformers' name.
        if part.startswith("weight_scale"):
            part, tensor = "weight_scale", tensor[:, None] if tensor.dim() == 1 else tensor
        modules[module][part] = tensor
    return {
        f"{module}.weight": compressor.decompress(parts, scheme)["weight"]
        for module, parts in modules.items()
        if "weight_scale" in parts
    }


@pytest.mark.parametrize(
    "name",
    [
        *("ct-fp8-tensor", "ct-fp8-channel", "ct-fp8-block", "ct-fp8-weight-only"),
        *("ct-w4a16", "ct-w4a16-asymmetric", "ct-w4a16-channel"),
    ],
)
def test_compressed_tensors_reads_the_same_values(quantized, name):
    model, _ = quantized(name)
    check_equal(model, dequantized_by_compressed_tensors(model))


@pytest.mark.parametrize(
    "name",
    ["awq", "modelopt-fp8-tensor", "modelopt-fp8-channel", "modelopt-fp8-block", "fp8-tensor"],
)
def test_the_converters_of_compressed_tensors_read_the_same_values(quantized, tmp_path, name):
    model, _ = quantized(name)
    if name == "awq":
        converter = convert.AutoAWQConverter.from_pretrained(str(model))
    elif name == "fp8-tensor":
        converter = convert.FP8Converter.from_pretrained(str(model))
    else:
        converter = convert.ModelOptConverter.from_pretrained(str(model))
    convert.convert_checkpoint(
        model, tmp_path / "converted", converter, max_workers=1, device="cpu"
    )
    theirs = dequantized_by_compressed_tensors(tmp_path / "converted")
    # The library multiplies in the scales' dtype, which for AWQ is float16.
    for folder in (model, tmp_path / "converted"):
        check_equal(folder, theirs, tolerance=1e-3 if name == "awq" else 1e-6)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM"])
def test_what_compressed_tensors_writes_is_read(original, tmp_path, preset):
    quantization = compressed_tensors.quantization
    model = load_base(original)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    expected = {}
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            # Scales are usually calibrated, but any will do.
            module.weight_scale.data.uniform_(0.01, 0.02)
            if not scheme.weights.symmetric:
                module.weight_zero_point.data.random_(-8, 8)
            expected[f"{name}.weight"] = quantization.fake_quantize(
                module.weight.data, module.weight_scale, module.weight_zero_point, scheme.weights
            )
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert settings_of(tmp_path)["format"] in ("float-quantized", "pack-quantized")
    check_equal(tmp_path, expected)


def test_transformers_reads_the_same_blocks(quantized):
    model, _ = quantized("fp8-block")
    config = FineGrainedFP8Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(model, quantization_config=config)
    check_equal(model, theirs.state_dict())


def dequantized_by_bitsandbytes(model):
    return {
        f"{name}.weight": bitsandbytes.functional.dequantize_4bit(
            module.weight.data, module.weight.quant_state
        )
        for name, module in model.named_modules()
        if isinstance(module, bitsandbytes.nn.Linear4bit)
    }


@pytest.mark.parametrize("name", ["nf4", "nf4-double"])
def test_bitsandbytes_reads_the_same_values(quantized, name):
    model, _ = quantized(name)
    theirs = AutoModelForCausalLM.from_pretrained(model, device_map="cpu")
    check_equal(model, dequantized_by_bitsandbytes(theirs), tolerance=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}),
        ("gpt2", {"bnb_4bit_use_double_quant": True}),
    ],
)
def test_what_bitsandbytes_writes_is_read(tmp_path, family, options):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    source = make_family(family, tmp_path / "source")
    theirs = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "model")
    check_equal(tmp_path / "model", dequantized_by_bitsandbytes(theirs), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(4224, 1024), (50, 160)])
def test_nf4_at_load_has_the_bits_of_bitsandbytes(shape, dtype, monkeypatch):
    functional = bitsandbytes.functional
    # The library's float32 kernel for CPUs rounds the scales through a lookup table. For float64
    # it takes the nearest level, as on the GPUs that adapters are trained on.
    op = torch.ops.bitsandbytes.quantize_blockwise
    kernel = op.default
    monkeypatch.setattr(op, "default", lambda x, *options: kernel(x.double(), *options))
    matrix = (0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    matrix[3] = 0
    packed, state = functional.quantize_4bit(matrix, quant_type="nf4", compress_statistics=True)
    ours = ToNf4().read(StoredModule("module", {"weight": matrix}), torch.device("cpu"), dtype)
    assert ours.dequantize().equal(functional.dequantize_4bit(packed, state))
