"""GPTQ checkpoints, as AutoGPTQ, optimum and GPTQModel write them."""

from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from engines.native.quantization.int4 import PER_WORD, Int4Format, order_by_group, unpack_words
from engines.native.quantization.scheme import Scheme, UnsupportedSchemeError
from engines.native.quantization.stored import StoredModule

_ONE_IN_EACH_NIBBLE = 0x11111111


@dataclass(frozen=True)
class GptqFormat(Int4Format):
    """`qweight` is [inputs / 8, outputs] and `qzeros` is [groups, outputs / 8]."""

    version: int
    desc_act: bool

    parts = ("qweight", "qzeros", "scales", "g_idx")
    codes_part, scales_part = "qweight", "scales"

    def shape(self, stored: StoredModule) -> tuple[int, int]:
        words, outputs = stored.matrix_shape("qweight", torch.int32)
        return outputs, words * PER_WORD

    def codes(self, stored: StoredModule, device: torch.device) -> Tensor:
        return unpack_words(stored.tensors["qweight"].to(device).T)

    def zeros(self, stored: StoredModule, groups: int, device: torch.device) -> Tensor:
        outputs, _ = self.shape(stored)
        words = stored.get("qzeros", [torch.int32], (groups, -(-outputs // PER_WORD))).to(device)
        if self.version == 1:
            # Version 1 stores each zero point less 1. GPTQModel subtracts from whole words, so a
            # zero point of 0 has borrowed from the next one, and this sum carries it back.
            words = words + _ONE_IN_EACH_NIBBLE
        return unpack_words(words)[:, :outputs]

    def order(self, stored: StoredModule, group_size: int) -> Tensor | None:
        if not self.desc_act and "g_idx" not in stored.tensors:
            return None
        return order_by_group(stored, "g_idx", self.shape(stored)[1], group_size)


class _Override(msgspec.Struct):
    bits: int | float | None = None
    group_size: int | None = None


class _Config(msgspec.Struct):
    bits: int | float = 4
    group_size: int = 128
    desc_act: bool = False
    # Different writers name the layout under different keys.
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, _Override | bool | None] | None = None
    """These are settings for the modules that match each pattern."""
    rotation: Any = None
    adapter: Any = None


def read_scheme(settings: dict[str, Any]) -> Scheme:
    config = msgspec.convert(settings, _Config)
    overrides = [one for one in (config.dynamic or {}).values() if isinstance(one, _Override)]
    for bits in (config.bits, *(one.bits for one in overrides if one.bits)):
        if bits != 4:
            raise UnsupportedSchemeError(f"GPTQ with {bits} bits")
    layout = (config.checkpoint_format or config.format or "gptq").lower()
    if config.is_marlin_format:
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise UnsupportedSchemeError(f"GPTQ in the {layout} layout")
    if config.pack_dtype.removeprefix("torch.") != "int32":
        raise UnsupportedSchemeError(f"GPTQ with pack_dtype={config.pack_dtype!r}")
    if config.rotation:
        raise UnsupportedSchemeError(f"GPTQ with rotation={config.rotation!r}")
    if config.adapter:
        raise UnsupportedSchemeError("GPTQ with an EoRA adapter")
    sizes = {config.group_size, *(one.group_size for one in overrides if one.group_size)}
    gptq = GptqFormat(tuple(sorted(sizes)), 2 if layout == "gptq_v2" else 1, config.desc_act)
    return Scheme(f"GPTQ, {gptq.name}", (gptq,))
