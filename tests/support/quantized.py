"""Writes quantised checkpoints as each format's own tools do, by rounding to the nearest value.

This needs only torch and safetensors, and shares no code with the engine. The formats' own
libraries read these files back in tests/engines/native/quantization/test_libraries.py.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IN_A_LAYER = r"\.\d+\."
NF4_LEVELS = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]


def quantize_checkpoint(
    source_folder, target_folder, format_name, *, modules=IN_A_LAYER, dequantized_folder=None
):
    """Write a copy of a model in one of `FORMATS`, and return its folder.

    The matrices whose names match the pattern `modules` are quantised. `dequantized_folder` gets
    an ordinary float32 checkpoint of the values that the quantised one stands for.
    """
    source = Path(source_folder)
    config = json.loads((source / "config.json").read_text())
    tensors = {}
    for file in source.glob("*.safetensors"):
        tensors |= load_file(file)
    matrices = [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.dim() == 2
    ]
    chosen = [name for name in matrices if re.search(modules, name)]
    ignored = sorted({*matrices, "lm_head"} - {*chosen})

    def is_conv1d(module):
        return config["model_type"] == "gpt2" and module != "lm_head"

    widths = [tensors[f"{name}.weight"].shape[0 if is_conv1d(name) else 1] for name in chosen]
    group = next(size for size in (128, 64, 32, 16, 8) if not any(w % size for w in widths))
    write, settings = _FORMATS[format_name](group, ignored)

    plain = {name: tensor.float() for name, tensor in tensors.items() if dequantized_folder}
    for module in chosen:
        matrix = tensors.pop(f"{module}.weight").to(DEVICE)
        parts, values = write(matrix.T.contiguous() if is_conv1d(module) else matrix)
        tensors |= {f"{module}.{part}": tensor.cpu() for part, tensor in parts.items()}
        if dequantized_folder:
            plain[f"{module}.weight"] = (values.T if is_conv1d(module) else values).cpu()
    if dequantized_folder:
        _save(source, Path(dequantized_folder), plain, config)
    target = Path(target_folder)
    if "quantization" in settings:
        _save(source, target, tensors, config)
        (target / "hf_quant_config.json").write_text(json.dumps(settings))
    else:
        _save(source, target, tensors, config | {"quantization_config": settings})
    return target


def _save(source, target, tensors, config):
    target.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        if file.is_file() and ".safetensors" not in file.name:
            shutil.copyfile(file, target / file.name)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config))


# Each of these roundings takes an [outputs, inputs] matrix.


def _round_to_fp8(matrix, strategy, scale_dtype):
    """Return the FP8 values, a 2-D grid of scales, and the float32 matrix that they stand for."""
    outputs, inputs = matrix.shape
    rows, columns = {"tensor": matrix.shape, "channel": (1, inputs), "block": (128, 128)}[strategy]
    padded = F.pad(matrix.float(), (0, -inputs % columns, 0, -outputs % rows))
    largest = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3))
    scales = (largest / 448).clamp(min=1e-7).to(scale_dtype)
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[:outputs, :inputs]
    values = (matrix.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def _round_to_int4(matrix, group, symmetric, shuffled, scale_dtype):
    """Return the codes, scales and zero points by output, each input's group, and the values."""
    inputs = matrix.shape[1]
    group = inputs if group == -1 else group
    places = torch.arange(inputs)
    if shuffled:  # Modules that share an input get one order, as they do from real activations.
        places = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    places = places.to(matrix.device)
    groups = F.pad(matrix.float()[:, places.argsort()], (0, -inputs % group))
    low, high = groups.unflatten(1, (-1, group)).aminmax(dim=2)
    low, high = low.clamp(max=0), high.clamp(min=0)
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    scales = (span / 15).clamp(min=1e-6).to(scale_dtype)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    g_idx = places // group
    scale, zero = scales.float()[:, g_idx], zeros[:, g_idx]
    codes = ((matrix.float() / scale).round() + zero).clamp(0, 15)
    return codes.long(), scales, zeros.long(), g_idx.int(), (codes - zero) * scale


def _round_to_levels(values, levels, block):
    """Return each value's nearest level, each block's largest magnitude, and the new values."""
    blocks = F.pad(values, (0, -len(values) % block)).view(-1, block)
    largest = blocks.abs().amax(1, keepdim=True)
    codes = torch.bucketize(blocks / largest.clamp(min=1e-30), (levels[1:] + levels[:-1]) / 2)
    rounded = (levels[codes] * largest).flatten()[: len(values)]
    return codes.flatten()[: len(values)], largest[:, 0], rounded


def _pack(codes, order=range(8)):
    """Pack each eight codes of a row into an int32. Nibble `i` holds the code `order[i]`."""
    eights = F.pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(eights[..., place] << 4 * nibble for nibble, place in enumerate(order)).int()


# Each of these formats returns a function that writes one matrix, and its config.


def _transformers_fp8(strategy, group, ignored):
    def write(matrix):
        values, scales, rounded = _round_to_fp8(matrix, strategy, torch.float32)
        if strategy == "block":
            return {"weight": values, "weight_scale_inv": scales}, rounded
        static = {"activation_scale": torch.tensor(0.05)}
        return {"weight": values, "weight_scale_inv": scales[0, 0]} | static, rounded

    return write, {
        "quant_method": "fp8",
        "activation_scheme": "dynamic" if strategy == "block" else "static",
        "weight_block_size": [128, 128] if strategy == "block" else None,
        "modules_to_not_convert": ignored,
    }


def _compressed_config(layout, weights, activations, ignored):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ignored,
    }


def _compressed_fp8(strategy, group, ignored, *, weight_only=False):
    def write(matrix):
        values, scales, rounded = _round_to_fp8(matrix, strategy, matrix.dtype)
        if strategy != "tensor":
            return {"weight": values, "weight_scale": scales}, rounded
        static = {"input_scale": torch.tensor([0.05], dtype=matrix.dtype)}
        return {"weight": values, "weight_scale": scales[0]} | static, rounded

    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = fp8 | {"strategy": strategy, "dynamic": False}
    if strategy == "block":
        weights["block_structure"] = [128, 128]
    if weight_only:
        return write, _compressed_config("naive-quantized", weights, None, ignored)
    activations = {
        "tensor": {"strategy": "tensor", "dynamic": False},
        "channel": {"strategy": "token", "dynamic": True},
        "block": {"strategy": "group", "group_size": 128, "dynamic": True},
    }[strategy]
    return write, _compressed_config("float-quantized", weights, fp8 | activations, ignored)


def _modelopt(strategy, group, ignored):
    def write(matrix):
        values, scales, rounded = _round_to_fp8(matrix, strategy, torch.float32)
        parts = {
            "tensor": {"weight_scale": scales[0, 0], "input_scale": torch.tensor(0.05)},
            "channel": {"weight_scale": scales[:, 0]},
            "block": {"weight_scale": scales[:, None, :, None]},
        }[strategy]
        return {"weight": values} | parts, rounded

    algorithms = {"tensor": "FP8", "channel": "FP8_PER_CHANNEL_PER_TOKEN", "block": "FP8_PB_WO"}
    settings = {"quant_algo": algorithms[strategy]}
    if strategy == "channel":  # Newer exports have their settings in config.json.
        return write, settings | {"quant_method": "modelopt", "ignore": ignored}
    settings |= {"kv_cache_quant_algo": None, "exclude_modules": ignored}
    return write, {"producer": {"name": "modelopt"}, "quantization": settings}


def _awq(group, ignored):
    def write(matrix):
        codes, scales, zeros, _, rounded = _round_to_int4(matrix, group, False, False, torch.half)
        pack = partial(_pack, order=(0, 2, 4, 6, 1, 3, 5, 7))
        return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, rounded

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return write, settings | {"version": "gemm", "modules_to_not_convert": ignored}


def _gptq(group, ignored, *, size=128, sym=True, desc_act=False, layout="gptq"):
    """Unlike the other formats, GPTQ allows a row's last group to be short."""

    def write(matrix):
        codes, scales, zeros, g_idx, rounded = _round_to_int4(
            matrix, size, sym, desc_act, torch.half
        )
        qzeros = _pack(zeros.T) - (0x11111111 if layout == "gptq" else 0)
        parts = {"qweight": _pack(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": g_idx}
        return parts, rounded

    settings = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": sym}
    settings |= {"desc_act": desc_act, "checkpoint_format": layout}
    return write, settings | {"lm_head": "lm_head" not in ignored}


def _w4a16(group, ignored, *, symmetric=True, channel=False, actorder=None):
    def write(matrix):
        codes, scales, zeros, g_idx, rounded = _round_to_int4(
            matrix, -1 if channel else group, symmetric, actorder == "group", matrix.dtype
        )
        parts = {"weight_packed": _pack(codes), "weight_scale": scales}
        parts["weight_shape"] = torch.tensor(matrix.shape)
        if not symmetric:
            parts["weight_zero_point"] = _pack(zeros.T).T
        if actorder == "group":
            parts["weight_g_idx"] = g_idx
        return parts, rounded

    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "actorder": actorder}
    weights |= {"strategy": "channel"} if channel else {"strategy": "group", "group_size": group}
    return write, _compressed_config("pack-quantized", weights, None, ignored)


def _nf4(group, ignored, *, double):
    def write(matrix):
        levels = torch.tensor(NF4_LEVELS, device=matrix.device)
        codes, scales, _ = _round_to_levels(matrix.float().flatten(), levels, 64)
        state = {"quant_type": "nf4", "blocksize": 64, "shape": list(matrix.shape)}
        state["dtype"] = str(matrix.dtype).removeprefix("torch.")
        parts = {"weight": (codes[::2] << 4 | codes[1::2]).byte()[:, None]}
        parts |= {"weight.absmax": scales, "weight.quant_map": levels}
        if double:  # A file carries its own levels for the scales, so any 256 will do.
            nested, offset = torch.linspace(-1, 1, 256, device=matrix.device) ** 3, scales.mean()
            scale_codes, largest, scales = _round_to_levels(scales - offset, nested, 256)
            scales = scales + offset
            parts |= {"weight.absmax": scale_codes.byte(), "weight.nested_absmax": largest}
            parts["weight.nested_quant_map"] = nested
            state |= {"nested_blocksize": 256, "nested_dtype": "float32"}
            state["nested_offset"] = offset.item()
        as_bytes = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        parts["weight.quant_state.bitsandbytes__nf4"] = as_bytes
        rounded = levels[codes] * scales.repeat_interleave(64)[: len(codes)]
        return parts, rounded.view(matrix.shape)

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
    settings |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": double}
    return write, settings | {"llm_int8_skip_modules": ignored}


_FORMATS = {
    "fp8-tensor": partial(_transformers_fp8, "tensor"),
    "fp8-block": partial(_transformers_fp8, "block"),
    "ct-fp8-tensor": partial(_compressed_fp8, "tensor"),
    "ct-fp8-channel": partial(_compressed_fp8, "channel"),
    "ct-fp8-block": partial(_compressed_fp8, "block"),
    "ct-fp8-weight-only": partial(_compressed_fp8, "channel", weight_only=True),
    "modelopt-fp8-tensor": partial(_modelopt, "tensor"),
    "modelopt-fp8-channel": partial(_modelopt, "channel"),
    "modelopt-fp8-block": partial(_modelopt, "block"),
    "awq": _awq,
    "gptq": _gptq,
    "gptq-desc-act": partial(_gptq, size=32, sym=False, desc_act=True),
    "gptq-v2": partial(_gptq, size=64, sym=False, layout="gptq_v2"),
    "gptq-channel": partial(_gptq, size=-1),
    "ct-w4a16": _w4a16,
    "ct-w4a16-asymmetric": partial(_w4a16, symmetric=False),
    "ct-w4a16-channel": partial(_w4a16, channel=True),
    "ct-w4a16-g-idx": partial(_w4a16, actorder="group"),
    "nf4": partial(_nf4, double=False),
    "nf4-double": partial(_nf4, double=True),
}
FORMATS = tuple(_FORMATS)
