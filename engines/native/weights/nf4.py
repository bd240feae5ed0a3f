"""bitsandbytes' NF4: each code picks one of 16 levels, which its group's scale multiplies."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from engines.native.weights.nibbles import for_each_input, unpack_nibbles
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

    @property
    def outputs(self) -> int:
        return len(self.words)

    @property
    def kind(self) -> Hashable:
        return type(self), self.group_size, self.levels

    def followed_by(self, others: Sequence[Self]) -> Self | None:
        parts = [self, *others]
        words = torch.cat([part.words for part in parts])
        return replace(self, words=words, scales=torch.cat([part.scales for part in parts], dim=1))

    def in_float32(self, start: int, stop: int) -> Tensor:
        codes = unpack_nibbles(self.words[start:stop], self.inputs)
        scales = for_each_input(self.scales[:, start:stop], self.group_size, self.inputs)
        return self.scales.new_tensor(self.levels)[codes.int()] * scales
