"""What the ops need from a base matrix, however it is stored."""

from collections.abc import Hashable
from typing import Protocol

from torch import Tensor

ALL_ROWS = slice(None)


class Weight(Protocol):
    """A matrix of [outputs, inputs]."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def kind(self) -> Hashable:
        """Weights of one kind and size are multiplied by the same kernel code."""

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias` by PyTorch's ops. This is the reference for the kernels."""

    def dequantize(self, rows: slice = ALL_ROWS) -> Tensor:
        """Return these rows as a plain matrix, in the dtype that the model computes in."""
