"""What the quantised formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.weights.weight import ALL_ROWS

_PIECE = 2**23
"""A matrix is expanded this many values at a time, which bounds the temporary memory."""


class QuantizedWeight(ABC):
    """A `Weight` that is stored as narrow values with scales."""

    dtype: torch.dtype
    """The dtype that the model computes in."""

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def kind(self) -> Hashable: ...

    @abstractmethod
    def followed_by(self, others: Sequence[Self]) -> Self | None:
        """Join weights of this kind along their outputs. Return None if that cannot be done."""

    @abstractmethod
    def in_float32(self, start: int, stop: int) -> Tensor:
        """Return the values of some rows."""

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in vars(self).values() if isinstance(field, Tensor))

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.dequantize().to(x.dtype), bias)

    def dequantize(self, rows: slice = ALL_ROWS) -> Tensor:
        start, stop, _ = rows.indices(self.outputs)
        empty = self.in_float32(start, start)
        matrix = empty.new_empty(stop - start, empty.shape[1], dtype=self.dtype)
        for piece in matrix.split(max(1, _PIECE // matrix.shape[1])):
            piece.copy_(self.in_float32(start, start + len(piece)))
            start += len(piece)
        return matrix
