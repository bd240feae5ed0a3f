"""FP8 checkpoints. transformers, compressed-tensors and ModelOpt differ only in names and shapes.

This file also reads the config of transformers' `fp8` method, which AutoFP8 shares.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from engines.native.quantization.scheme import Format, Scheme, UnsupportedSchemeError
from engines.native.quantization.stored import FLOATS, StoredModule, copy_to
from engines.native.weights.fp8 import (
    BLOCK,
    FP8,
    BlockFp8Weight,
    Fp8Weight,
    ScaledFp8,
    has_fp8_arithmetic,
)

Strategy = Literal["tensor", "channel", "block"]
"""It says which values share a scale."""

_EXPONENT_BIAS = 127
_SCALE_DTYPES = (*FLOATS, torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Fp8Format(Format):
    strategies: tuple[Strategy, ...]
    """The config allows these, and the shape of a module's scale picks one."""
    quantizes_inputs: bool

    bits = 8
    parts = (
        *("weight", "weight_scale", "weight_scale_inv", "weight_zero_point"),
        # Activations are scaled token by token as they come, so these are not read.
        *("input_scale", "input_zero_point", "activation_scale"),
    )

    @property
    def name(self) -> str:
        words = {"tensor": "tensor", "channel": "channel", "block": f"{BLOCK} x {BLOCK} block"}
        return "FP8 by " + " or ".join(words[strategy] for strategy in self.strategies)

    def holds(self, stored: StoredModule) -> bool:
        return "weight" in stored.tensors and stored.tensors["weight"].dtype == FP8

    def shape(self, stored: StoredModule) -> tuple[int, int]:
        return stored.matrix_shape("weight", FP8)

    def nbytes(self, stored: StoredModule, dtype: torch.dtype) -> int:
        outputs, inputs = self.shape(stored)
        _, scales, strategy = self._scales(stored)
        count = scales.numel() if strategy == "block" else outputs
        return outputs * inputs + count * torch.float32.itemsize

    def read(self, stored: StoredModule, device: torch.device, dtype: torch.dtype) -> ScaledFp8:
        outputs, inputs = self.shape(stored)
        zeros = stored.tensors.get("weight_zero_point")
        if zeros is not None and zeros.float().any():
            raise stored.fault("weight_zero_point", "should be zero, since FP8 is symmetric")
        part, scales, strategy = self._scales(stored)
        if scales.dtype == torch.uint8:
            scales = torch.exp2(scales.float() - _EXPONENT_BIAS)
        scales = copy_to(stored.finite(part, scales.float()), device)
        values = copy_to(stored.tensors["weight"], device)
        quantizes_inputs = self.quantizes_inputs and has_fp8_arithmetic(device)
        if strategy == "block":
            scales = scales.view(_blocks(outputs), _blocks(inputs))
            return BlockFp8Weight(values, scales, dtype, quantizes_inputs)
        scales = scales.flatten().expand(outputs).contiguous()
        return Fp8Weight(values, scales, dtype, quantizes_inputs)

    def _scales(self, stored: StoredModule) -> tuple[str, Tensor, Strategy]:
        outputs, inputs = self.shape(stored)
        rows, columns = _blocks(outputs), _blocks(inputs)
        shapes: dict[Strategy, list[tuple[int, ...]]] = {
            "tensor": [(), (1,), (1, 1)],
            "channel": [(outputs, 1), (outputs,)],
            "block": [(rows, columns), (rows, 1, columns, 1)],
        }
        allowed = {shape: strategy for strategy in self.strategies for shape in shapes[strategy]}
        # Despite its name, weight_scale_inv multiplies the values too.
        part = "weight_scale_inv" if "weight_scale_inv" in stored.tensors else "weight_scale"
        scales = stored.get(part, _SCALE_DTYPES, *allowed)
        return part, scales, allowed[tuple(scales.shape)]


class _Config(msgspec.Struct):
    weight_block_size: list[int] | None = None
    activation_scheme: str | None = "dynamic"
    fmt: str = "e4m3"


def read_scheme(settings: dict[str, Any]) -> Scheme:
    config = msgspec.convert(settings, _Config)
    if config.fmt != "e4m3":
        raise UnsupportedSchemeError(f"FP8 with fmt={config.fmt!r}")
    if config.weight_block_size not in (None, [BLOCK, BLOCK]):
        raise UnsupportedSchemeError(f"FP8 with weight_block_size={config.weight_block_size}")
    strategies: tuple[Strategy, ...] = ("tensor", "channel")
    if config.weight_block_size:
        strategies = ("block",)
    fp8 = Fp8Format(strategies, config.activation_scheme in ("dynamic", "static"))
    return Scheme(fp8.name, (fp8,), flag="fp8")


def _blocks(size: int) -> int:
    return math.ceil(size / BLOCK)
