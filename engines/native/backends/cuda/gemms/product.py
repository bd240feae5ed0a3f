"""The result of a base GEMM, as the fused kernels take it."""

from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from engines.native.backends.cuda.kernels.fp8 import finish_product
from engines.native.backends.cuda.tuning import Tuning

_BLOCK = 1024


class Product(NamedTuple):
    """The kernel that reads `values` must apply the scales and the bias, where there are any."""

    values: Tensor
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    bias: Tensor | None = None

    def finished(self, tuning: Tuning) -> Tensor:
        """Apply them in place, for a reader that cannot."""
        if self.column_scales is not None or self.bias is not None:
            rows, width = self.values.shape
            finish_product[rows, cdiv(width, _BLOCK)](
                *self, WIDTH=width, BLOCK=_BLOCK, **tuning.launch
            )
        return self.values
