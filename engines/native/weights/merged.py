"""Merges the weights of modules that share an input, such as q, k and v."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engines.native.weights.quantized import QuantizedWeight
from engines.native.weights.weight import ALL_ROWS, Weight


@dataclass(frozen=True, eq=False)
class SplitWeight:
    """Parts that no one matrix can hold, as when they differ in format. Each has its own GEMM."""

    parts: tuple[Weight, ...]

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def kind(self) -> Hashable:
        return tuple(part.kind for part in self.parts)

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = torch.cat([part.matmul(x) for part in self.parts], dim=-1)
        return y if bias is None else y.add_(bias)

    def dequantize(self, rows: slice = ALL_ROWS) -> Tensor:
        start, stop, _ = rows.indices(self.outputs)
        pieces = []
        for part in self.parts:
            pieces.append(part.dequantize(slice(max(start, 0), max(stop, 0))))
            start, stop = start - part.outputs, stop - part.outputs
        return torch.cat(pieces)


def parts_of(weight: Weight) -> tuple[Weight, ...]:
    return weight.parts if isinstance(weight, SplitWeight) else (weight,)


def merge(parts: Sequence[Weight]) -> Weight:
    """Join weights along their outputs. Dense ones are joined before they are laid out."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, QuantizedWeight) and all(part.kind == first.kind for part in parts):
        others: Sequence[Any] = parts[1:]
        if (joined := first.followed_by(others)) is not None:
            return joined
    return SplitWeight(tuple(parts))
