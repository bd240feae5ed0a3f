"""FP8 matrices, with a scale for each output or for each block of 128 by 128."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.weights.quantized import QuantizedWeight

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128
SMALLEST_SCALE = 1e-30
"""Values that are all zero get this scale, since zero cannot be divided by."""


def has_fp8_arithmetic(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in FP8, and the float32 scale of each vector along its last axis."""
    scales = (x.abs().amax(dim=-1, keepdim=True).float() / FP8_MAX).clamp(min=SMALLEST_SCALE)
    return (x / scales).to(FP8), scales


@dataclass(frozen=True, eq=False)
class ScaledFp8(QuantizedWeight):
    values: Tensor  # float8_e4m3fn [outputs, inputs]
    scales: Tensor  # float32
    dtype: torch.dtype
    quantizes_inputs: bool = False
    """If this is true, 16-bit activations are rounded to FP8 too, with scales of their own.

    Whoever sets it has checked `has_fp8_arithmetic`.
    """

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    @property
    def kind(self) -> Hashable:
        return type(self), self.quantizes_inputs

    @property
    @abstractmethod
    def input_group(self) -> int:
        """This many adjacent activations of a row share a scale."""

    def rounds(self, x: Tensor) -> bool:
        """Say whether `x` is rounded to FP8 for the product. FP8 GEMMs need sizes of 16."""
        aligned = self.outputs % 16 == 0 and self.inputs % 16 == 0
        return self.quantizes_inputs and aligned and x.dtype != torch.float32

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.rounds(x):
            return super().matmul(x, bias)
        groups = F.pad(x, (0, -self.inputs % self.input_group)).unflatten(
            -1, (-1, self.input_group)
        )
        values, scales = quantize_rows(groups)
        rounded = (values.float() * scales).flatten(-2)[..., : self.inputs]
        return super().matmul(rounded.to(x.dtype), bias)

    def followed_by(self, others: Sequence[Self]) -> Self | None:
        parts = [self, *others]
        values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(FP8)
        return replace(self, values=values, scales=torch.cat([part.scales for part in parts]))


class Fp8Weight(ScaledFp8):
    """`scales` is [outputs]. One scale for a whole tensor is repeated for each output."""

    @classmethod
    def quantize(cls, matrix: Tensor, dtype: torch.dtype) -> Self:
        values, scales = quantize_rows(matrix)
        return cls(values, scales[:, 0], dtype, has_fp8_arithmetic(matrix.device))

    @property
    def input_group(self) -> int:
        return self.inputs

    def in_float32(self, start: int, stop: int) -> Tensor:
        return self.values[start:stop].float() * self.scales[start:stop, None]


class BlockFp8Weight(ScaledFp8):
    """`scales` is [outputs / 128, inputs / 128], each rounded up."""

    @property
    def input_group(self) -> int:
        return BLOCK

    def followed_by(self, others: Sequence[Self]) -> Self | None:
        if any(part.outputs % BLOCK for part in [self, *others][:-1]):
            return None
        return super().followed_by(others)

    def in_float32(self, start: int, stop: int) -> Tensor:
        blocks = torch.arange(start, stop, device=self.scales.device) // BLOCK
        scales = self.scales[blocks].repeat_interleave(BLOCK, dim=1)[:, : self.inputs]
        return self.values[start:stop].float() * scales
