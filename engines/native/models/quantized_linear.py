"""The module that stands for a quantised linear layer in transformers' model."""

import threading

import torch
from torch import Tensor, nn

from engines.native.quantization.scheme import Format
from engines.native.quantization.stored import StoredModule
from engines.native.weights.dense import DenseWeight
from engines.native.weights.weight import Weight

_REPACKING = threading.Lock()
"""Threads upload matrices side by side, but repack them in turn, which takes far more memory."""


class QuantizedLinear(nn.Module):
    """Its tensors stay in the file until a decoder reads them."""

    matrix: Weight
    """`load` sets this, after which the module can run."""

    def __init__(
        self, plain: nn.Module, stored: StoredModule, format: Format, expand: bool
    ) -> None:
        """This replaces `plain`. With `expand`, the matrix is dequantised as it is read."""
        super().__init__()
        # Families' code reads this weight's dtype and device. It is empty, so it takes no memory.
        empty = plain.get_parameter("weight").new_empty(0)
        self.weight, self.bias = nn.Parameter(empty, requires_grad=False), plain.bias
        self._stored, self._format, self._expand = stored, format, expand

    def quantized_bytes(self, dtype: torch.dtype) -> int:
        return self._format.nbytes(self._stored, dtype)

    def take(self, device: torch.device, dtype: torch.dtype) -> Weight:
        """Read the matrix onto the device, and let go of the file."""
        stored = self._stored.with_matrix_on(device)
        del self._stored
        with _REPACKING:
            weight = self._format.read(stored, device, dtype)
        return DenseWeight(weight.dequantize()) if self._expand else weight

    def load(self, device: torch.device, dtype: torch.dtype) -> None:
        self.matrix = self.take(device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        bias: Tensor | None = self.bias  # type: ignore[assignment]
        if isinstance(self.matrix, DenseWeight):  # The proof may ask for a wider dtype.
            return nn.functional.linear(x, self.matrix.matrix.to(x.dtype), bias)
        return self.matrix.matmul(x, bias)


def quantized_bytes(loaded: nn.Module, dtype: torch.dtype) -> dict[str, int]:
    """Return the size of each quantised matrix of a model whose weights are yet to be read."""
    return {
        name: module.quantized_bytes(dtype)
        for name, module in loaded.named_modules()
        if isinstance(module, QuantizedLinear)
    }
