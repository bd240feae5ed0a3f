"""Unquantised matrices, in the layouts in which the back ends multiply them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.weights.weight import ALL_ROWS, Weight

LayOut = Callable[[Tensor], Weight]
"""It turns an [outputs, inputs] matrix into the layout that a back end multiplies."""


@dataclass(frozen=True, eq=False)
class DenseWeight:
    matrix: Tensor
    """It is plain, or in oneDNN's blocked layout."""

    @property
    def outputs(self) -> int:
        return self.matrix.shape[0]

    @property
    def inputs(self) -> int:
        return self.matrix.shape[1]

    @property
    def nbytes(self) -> int:
        return self.matrix.numel() * self.matrix.itemsize

    @property
    def kind(self) -> Hashable:
        return "dense"

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.matrix.is_mkldnn:
            multiply = torch.ops.mkldnn._linear_pointwise.default
            y: Tensor = multiply(x, self.matrix, bias, "none", [], "")
            return y
        return F.linear(x, self.matrix, bias)

    def dequantize(self, rows: slice = ALL_ROWS) -> Tensor:
        return self.matrix.to_dense()[rows]


@dataclass(frozen=True, eq=False)
class PanelWeight:
    """A matrix as the C kernels read it. They compute in float32."""

    panels: Tensor  # [panels, inputs, 2, lanes]
    outputs: int

    @property
    def inputs(self) -> int:
        return self.panels.shape[1]

    @property
    def nbytes(self) -> int:
        return self.panels.nbytes

    @property
    def kind(self) -> Hashable:
        return "panels", self.panels.dtype

    def matmul(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.dequantize(), bias)

    def dequantize(self, rows: slice = ALL_ROWS) -> Tensor:
        return self.panels.permute(0, 2, 3, 1).flatten(0, 2)[: self.outputs][rows].float()


def for_torch(matrix: Tensor) -> DenseWeight:
    """On the CPU, use oneDNN's blocked layout, which is several times faster with few rows."""
    if matrix.is_cuda or not _onednn_supports(matrix.dtype):
        return DenseWeight(matrix)
    return DenseWeight(torch.ops.mkldnn._reorder_linear_weight(matrix, 16))


def in_panels(matrix: Tensor, lanes: int) -> PanelWeight:
    """Lay out for the C kernels. Use bfloat16 if that is exact."""
    narrow = matrix.bfloat16()
    paired = torch.equal(narrow.float(), matrix)
    padded = F.pad(narrow if paired else matrix, (0, 0, 0, -len(matrix) % (2 * lanes)))
    panels: Tensor = padded.unflatten(0, (-1, 2, lanes)).permute(0, 3, 1, 2)
    return PanelWeight(panels.mT.contiguous().mT if paired else panels.contiguous(), len(matrix))


def _onednn_supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32
