"""compressed-tensors checkpoints, which llm-compressor writes: FP8, and W4A16 packed in int32."""

from dataclasses import dataclass
from typing import Any, cast

import msgspec
import torch
from torch import Tensor

from engines.native.quantization.fp8 import Fp8Format, Strategy
from engines.native.quantization.int4 import (
    PER_WORD,
    SYMMETRIC_ZERO,
    WHOLE_ROW,
    Int4Format,
    order_by_group,
    unpack_words,
)
from engines.native.quantization.scheme import Scheme, UnsupportedSchemeError
from engines.native.quantization.stored import StoredModule
from engines.native.weights.fp8 import BLOCK

_FP8_LAYOUTS = ("float-quantized", "naive-quantized")
_INT4_LAYOUTS = ("pack-quantized",)


@dataclass(frozen=True)
class W4A16Format(Int4Format):
    """`weight_packed` is [outputs, inputs / 8] and `weight_zero_point` is [outputs / 8, groups]."""

    needs_zeros: bool
    needs_order: bool

    parts = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
    codes_part, scales_part, scales_by_output = "weight_packed", "weight_scale", True

    def shape(self, stored: StoredModule) -> tuple[int, int]:
        outputs, inputs = stored.get("weight_shape", [torch.int64, torch.int32], (2,)).tolist()
        stored.matrix_shape("weight_packed", torch.int32)
        stored.get("weight_packed", [torch.int32], (outputs, -(-inputs // PER_WORD)))
        return outputs, inputs

    def codes(self, stored: StoredModule, device: torch.device) -> Tensor:
        _, inputs = self.shape(stored)
        return unpack_words(stored.tensors["weight_packed"].to(device))[:, :inputs]

    def zeros(self, stored: StoredModule, groups: int, device: torch.device) -> Tensor | None:
        part, (outputs, _) = "weight_zero_point", self.shape(stored)
        if part not in stored.tensors and not self.needs_zeros:
            return None
        if stored.get(part, [torch.int32, torch.int8]).dtype == torch.int8:
            # Older releases left the zero points signed and unpacked.
            signed = stored.get(part, [torch.int8], (outputs, groups)).to(device)
            return (signed.T + SYMMETRIC_ZERO).to(torch.uint8)
        words = stored.get(part, [torch.int32], (-(-outputs // PER_WORD), groups))
        return unpack_words(words.to(device).T)[:, :outputs]

    def order(self, stored: StoredModule, group_size: int) -> Tensor | None:
        groups = stored.tensors.get("weight_g_idx")
        # The library fills this tensor with -1 until it has an order.
        if not self.needs_order and (groups is None or (groups == -1).all()):
            return None
        return order_by_group(stored, "weight_g_idx", self.shape(stored)[1], group_size)


class _Numbers(msgspec.Struct):
    """How one kind of tensor is quantised. The defaults are the library's."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | str | None = None
    actorder: str | bool | None = None

    def __post_init__(self) -> None:
        if self.strategy is None and self.group_size:
            self.strategy = "channel" if self.group_size == WHOLE_ROW else "group"
        self.strategy = self.strategy or "tensor"

    @property
    def kind(self) -> str:
        return f"{'FP' if self.type == 'float' else self.type.upper()}{self.num_bits}"


class _Group(msgspec.Struct):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_scheme(settings: dict[str, Any]) -> Scheme:
    config = msgspec.convert(settings, _Config)
    if config.transform_config:
        raise UnsupportedSchemeError("compressed-tensors with a transform_config")
    if (sparsity := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise UnsupportedSchemeError(f"compressed-tensors with {sparsity} sparsity")

    fp8: list[_Numbers] = []
    int4: list[_Numbers] = []
    quantizes_inputs = True
    for group in (config.config_groups or {}).values():
        if group.weights is None:
            continue
        _refuse_others(group.weights, group.input_activations, group.format or config.format)
        if group.weights.kind == "FP8":
            fp8.append(group.weights)
            quantizes_inputs &= group.input_activations is not None
        else:
            int4.append(group.weights)

    formats: list[Fp8Format | W4A16Format] = []
    if fp8:
        strategies = sorted({cast(Strategy, weights.strategy) for weights in fp8})
        formats.append(Fp8Format(tuple(strategies), quantizes_inputs))
    if int4:
        sizes = {weights.group_size or WHOLE_ROW for weights in int4}
        needs_zeros = not any(weights.symmetric for weights in int4)
        needs_order = all(weights.actorder in ("group", "dynamic", True) for weights in int4)
        formats.append(W4A16Format(tuple(sorted(sizes)), needs_zeros, needs_order))
    name = "compressed-tensors, " + " and ".join(one.name for one in formats)
    cache, other_kv_cache = config.kv_cache_scheme, None
    if cache and (cache.kind, cache.strategy) != ("FP8", "tensor"):
        other_kv_cache = f"{cache.kind} by {cache.strategy}"
    return Scheme(name, tuple(formats), None if int4 else "fp8", other_kv_cache=other_kv_cache)


def _refuse_others(weights: _Numbers, activations: _Numbers | None, layout: str | None) -> None:
    inputs = activations and activations.kind
    described = f"{weights.kind} weights by {weights.strategy}"
    if weights.strategy == "block":
        described += f" of {weights.block_structure}"
    if inputs:
        described += f" and {inputs} activations"
    layouts: tuple[str, ...] = ()
    if weights.kind == "FP8" and weights.symmetric and inputs in (None, "FP8"):
        in_blocks = weights.strategy == "block" and weights.block_structure == [BLOCK, BLOCK]
        if in_blocks or weights.strategy in ("tensor", "channel"):
            layouts = _FP8_LAYOUTS
    elif weights.kind == "INT4" and not inputs and weights.strategy in ("group", "channel"):
        layouts = _INT4_LAYOUTS
    if not layouts or layout not in (*layouts, "mixed-precision"):
        raise UnsupportedSchemeError(f"compressed-tensors' {layout} format, with {described}")
