"""AWQ checkpoints in the `gemm` layout, as AutoAWQ and GPTQModel write them."""

from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from engines.native.quantization.int4 import PER_WORD, Int4Format, unpack_words
from engines.native.quantization.scheme import Scheme, UnsupportedSchemeError
from engines.native.quantization.stored import StoredModule


@dataclass(frozen=True)
class AwqFormat(Int4Format):
    """`qweight` is [inputs, outputs / 8] and `qzeros` is [groups, outputs / 8]."""

    has_zeros: bool

    parts = ("qweight", "qzeros", "scales")
    codes_part, scales_part = "qweight", "scales"

    def shape(self, stored: StoredModule) -> tuple[int, int]:
        inputs, words = stored.matrix_shape("qweight", torch.int32)
        return words * PER_WORD, inputs

    def codes(self, stored: StoredModule, device: torch.device) -> Tensor:
        return _unpack(stored.tensors["qweight"].to(device)).T

    def zeros(self, stored: StoredModule, groups: int, device: torch.device) -> Tensor | None:
        if not self.has_zeros and "qzeros" not in stored.tensors:
            return None
        outputs, _ = self.shape(stored)
        words = stored.get("qzeros", [torch.int32], (groups, outputs // PER_WORD))
        return _unpack(words.to(device))


def _unpack(words: Tensor) -> Tensor:
    """A word holds its four even outputs first, and then its four odd ones."""
    codes: Tensor = unpack_words(words).unflatten(1, (-1, 2, 4))
    return codes.mT.flatten(1)


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    # Different writers name the layout under different keys.
    version: str | None = None
    format: str | None = None
    checkpoint_format: str | None = None
    backend: str | None = None


def read_scheme(settings: dict[str, Any]) -> Scheme:
    config = msgspec.convert(settings, _Config)
    if config.bits != 4:
        raise UnsupportedSchemeError(f"AWQ with {config.bits} bits")
    for layout in (config.version, config.format, config.checkpoint_format):
        if layout and layout.lower() != "gemm":
            raise UnsupportedSchemeError(f"AWQ in the {layout} layout")
    if config.backend == "llm-awq":
        raise UnsupportedSchemeError("AWQ in the llm-awq layout")
    awq = AwqFormat((config.group_size,), config.zero_point)
    return Scheme(f"AWQ, {awq.name}", (awq,))
