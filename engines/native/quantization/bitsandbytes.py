"""bitsandbytes' NF4 checkpoints, which are the usual bases of QLoRA adapters."""

import math
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from engines.native.quantization.scheme import Format, Scheme, UnsupportedSchemeError
from engines.native.quantization.stored import FLOATS, StoredModule
from engines.native.weights.nf4 import Nf4Weight

_STATE = "weight.quant_state.bitsandbytes__nf4"
_Size = Annotated[int, msgspec.Meta(gt=0)]


class _State(msgspec.Struct):
    shape: tuple[_Size, _Size]
    blocksize: _Size
    # With double quantisation, the scales are 8-bit codes in blocks of their own.
    nested_blocksize: _Size | None = None
    nested_offset: float | None = None


class Nf4Format(Format):
    """`weight` is the flattened matrix, with two codes in a byte and the high nibble first."""

    bits = 4
    parts = (
        *("weight", "weight.absmax", "weight.quant_map", _STATE),
        *("weight.nested_absmax", "weight.nested_quant_map"),
    )

    def holds(self, stored: StoredModule) -> bool:
        weight = stored.tensors.get("weight")
        # With bnb_4bit_quant_storage, the bytes pose as floats.
        has_bytes = weight is not None and weight.dtype == torch.uint8
        return has_bytes or "weight.absmax" in stored.tensors or _STATE in stored.tensors

    def shape(self, stored: StoredModule) -> tuple[int, int]:
        outputs, inputs = _read_state(stored).shape
        weight = stored.get("weight", [torch.uint8, torch.int8, *FLOATS])
        if weight.numel() != math.ceil(outputs * inputs / (2 * weight.itemsize)):
            problem = f"has {weight.nbytes} bytes, which is wrong for {(outputs, inputs)}"
            raise stored.fault("weight", problem)
        return outputs, inputs

    def nbytes(self, stored: StoredModule, dtype: torch.dtype) -> int:
        state = _read_state(stored)
        return Nf4Weight.bytes_for(*state.shape, state.blocksize)

    def read(self, stored: StoredModule, device: torch.device, dtype: torch.dtype) -> Nf4Weight:
        state, (outputs, inputs) = _read_state(stored), self.shape(stored)
        levels = stored.finite("weight.quant_map", stored.get("weight.quant_map", FLOATS, (16,)))
        scales = stored.finite("weight.absmax", _read_scales(stored, state, device))
        pairs = stored.tensors["weight"].to(device).reshape(-1).view(torch.uint8)
        codes = torch.stack([pairs >> 4, pairs & 15], dim=1).flatten()[: outputs * inputs]
        return Nf4Weight.from_blocks(
            codes.view(outputs, inputs), scales, state.blocksize, tuple(levels.tolist()), dtype
        )


def _read_state(stored: StoredModule) -> _State:
    text = bytes(stored.get(_STATE, [torch.uint8]).flatten().tolist())
    try:
        return msgspec.json.decode(text, type=_State)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise stored.fault(_STATE, f"is damaged ({error})") from error


def _read_scales(stored: StoredModule, state: _State, device: torch.device) -> Tensor:
    """Return the float32 scale of each block."""
    blocks = math.ceil(math.prod(state.shape) / state.blocksize)
    if state.nested_blocksize is None or state.nested_offset is None:
        return stored.get("weight.absmax", FLOATS, (blocks,)).to(device).float()
    codes = stored.get("weight.absmax", [torch.uint8], (blocks,)).to(device)
    sizes = {"nested_quant_map": 256, "nested_absmax": math.ceil(blocks / state.nested_blocksize)}
    levels, scales = (
        stored.finite(f"weight.{part}", stored.get(f"weight.{part}", FLOATS, (size,))).to(device)
        for part, size in sizes.items()
    )
    scale_of_each = scales.float()[torch.arange(blocks, device=device) // state.nested_blocksize]
    return levels.float()[codes.int()] * scale_of_each + state.nested_offset


class _Config(msgspec.Struct):
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"


def read_scheme(settings: dict[str, Any]) -> Scheme:
    config = msgspec.convert(settings, _Config)
    if not config.load_in_4bit:
        raise UnsupportedSchemeError("bitsandbytes' int8")
    if config.bnb_4bit_quant_type != "nf4":
        raise UnsupportedSchemeError(f"bitsandbytes' {config.bnb_4bit_quant_type}")
    return Scheme("bitsandbytes, NF4", (Nf4Format(),), flag="nf4")
