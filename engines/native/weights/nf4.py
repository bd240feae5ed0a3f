"""bitsandbytes' NF4: each code picks one of 16 levels, which its group's scale multiplies."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from engines.native.weights.nibbles import (
    for_each_input,
    pack_nibbles,
    packed_bytes,
    unpack_nibbles,
)
from engines.native.weights.quantized import QuantizedWeight


@dataclass(frozen=True, eq=False)
class Nf4Weight(QuantizedWeight):
    words: Tensor  # as `pack_nibbles` returns them
    scales: Tensor  # float32 [groups, outputs], with any double quantisation undone
    levels: tuple[float, ...]
    inputs: int
    group_size: int
    """bitsandbytes' blocks run on from row to row, so this is `gcd(block size, inputs)`."""
    dtype: torch.dtype

    @classmethod
    def from_blocks(
        cls,
        codes: Tensor,
        scales: Tensor,
        block_size: int,
        levels: tuple[float, ...],
        dtype: torch.dtype,
    ) -> Self:
        """`codes` is uint8 [outputs, inputs]. `scales` has one for each block of it, flattened."""
        outputs, inputs = codes.shape
        group_size = math.gcd(block_size, inputs)
        starts = torch.arange(0, outputs * inputs, group_size, device=scales.device)
        of_groups = scales[starts // block_size].view(outputs, -1).T.contiguous()
        return cls(pack_nibbles(codes), of_groups, levels, inputs, group_size, dtype)

    @staticmethod
    def bytes_for(outputs: int, inputs: int, block_size: int) -> int:
        groups = outputs * inputs // math.gcd(block_size, inputs)
        return packed_bytes(outputs, inputs) + groups * torch.float32.itemsize

    @property
    def outputs(self) -> int:
        return self.words.shape[1]

    @property
    def kind(self) -> Hashable:
        return type(self), self.group_size, self.levels

    def followed_by(self, others: Sequence[Self]) -> Self | None:
        parts = [self, *others]
        words = torch.cat([part.words for part in parts], dim=1)
        return replace(self, words=words, scales=torch.cat([part.scales for part in parts], dim=1))

    def in_float32(self, start: int, stop: int) -> Tensor:
        codes = unpack_nibbles(self.words[:, start:stop], self.inputs)
        scales = for_each_input(self.scales[:, start:stop], self.group_size, self.inputs)
        return levels_on(self.levels, self.scales.device)[codes.int()] * scales


@cache
def levels_on(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """The table is uploaded once, since a CUDA graph cannot record an upload."""
    return torch.tensor(levels, dtype=torch.float32, device=device)
