"""Sends each base GEMM to cuBLAS or to one of our kernels, by its weight and its rows."""

from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.backends.cuda.gemms import four_bit, fp8
from engines.native.backends.cuda.gemms.four_bit import FourBitGemm, FourBitWeight
from engines.native.backends.cuda.gemms.fp8 import Fp8Gemm, Fp8Rows
from engines.native.backends.cuda.gemms.product import Product
from engines.native.backends.cuda.gemms.tiled import tiled_gemm
from engines.native.backends.cuda.tuning import Tuning
from engines.native.weights.dense import DenseWeight
from engines.native.weights.fp8 import ScaledFp8
from engines.native.weights.int4 import Int4Weight
from engines.native.weights.layers import Linear, Weights
from engines.native.weights.merged import SplitWeight, parts_of
from engines.native.weights.weight import Weight

_CLOSE = 2e-2
"""Two GEMMs that sum in different orders have at most this relative difference."""
_TELLING = 2**16
"""With fewer results than this, such GEMMs could round them all alike by chance."""


class Gemms:
    def __init__(self, weights: Weights) -> None:
        like = weights.embedding
        matrices = [one for linear in weights.linears for one in parts_of(linear.weight)]
        self._four_bit = FourBitGemm(like)
        self._fp8 = Fp8Gemm(like)
        self._fp8_readers = {
            w.inputs: w for w in matrices if isinstance(w, ScaledFp8) and w.rounds(like)
        }
        self._fp8_copy: tuple[Tensor, Fp8Rows] | None = None
        """The next GEMM's input, and a copy of it that is rounded to FP8 already."""
        self._with_cublas: set[tuple[Hashable, int]] = set()
        """The kinds of layer and the numbers of rows for which cuBLAS has passed its trial."""

    def product(self, x: Tensor, linear: Linear, tuning: Tuning) -> Product:
        product = self._product(x, linear, tuning, (linear.kind, len(x)) in self._with_cublas)
        self._fp8_copy = None  # The caller may now change `x`.
        return product

    def round_inputs(self, x: Tensor, linear: Linear, tuning: Tuning) -> None:
        """Round `x` to FP8 now if `product` would, so that the GEMM is all that it launches."""
        weight = linear.weight
        if isinstance(weight, ScaledFp8) and weight.rounds(x):
            self._fp8_copy = x, self._in_fp8(x, weight, tuning)

    def _product(self, x: Tensor, linear: Linear, tuning: Tuning, cublas: bool) -> Product:
        if not isinstance(linear.weight, SplitWeight):
            return self._multiply(x, linear.weight, linear.bias, tuning, cublas)
        products = [self._multiply(x, part, None, tuning, cublas) for part in linear.weight.parts]
        y = torch.cat([product.finished(tuning) for product in products], dim=1)
        return Product(y if linear.bias is None else y.add_(linear.bias))

    def room_for_fp8_copy(self, x: Tensor) -> Fp8Rows | None:
        """If a GEMM is likely to want `x` in FP8, return where its writer must put that copy."""
        reader = self._fp8_readers.get(x.shape[1])
        if reader is None:
            return None
        copy = Fp8Rows.room_for(x, reader)
        self._fp8_copy = x, copy
        return copy

    def try_cublas(self, x: Tensor, linear: Linear, tuning: Tuning) -> None:
        """Use cuBLAS for this size from now on, if it runs and agrees with our own kernel."""
        if tuning.deterministic and len(x) * linear.weight.outputs < _TELLING:
            return
        ours = self._product(x, linear, tuning, cublas=False).values.float()
        try:
            theirs = self._product(x, linear, tuning, cublas=True).values.float()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):  # Which FP8 GEMMs it has depends on the card.
            return
        if (theirs - ours).norm() <= (0 if tuning.deterministic else _CLOSE * ours.norm()):
            self._with_cublas.add((linear.kind, len(x)))

    def _multiply(
        self, x: Tensor, weight: Weight, bias: Tensor | None, tuning: Tuning, cublas: bool
    ) -> Product:
        if isinstance(weight, ScaledFp8):
            if not weight.rounds(x):
                return Product(fp8.widened_gemm(x, weight, bias, tuning))
            return self._fp8(self._in_fp8(x, weight, tuning), weight, bias, tuning, cublas)
        if isinstance(weight, FourBitWeight) and four_bit.has_kernels(weight):
            if isinstance(weight, Int4Weight) and weight.order is not None:
                x = x.index_select(1, weight.order)
            if len(x) <= four_bit.FEW_ROWS:
                return Product(self._four_bit(x, weight, bias, tuning))
            matrix = self._four_bit.expanded(weight, tuning)
        else:
            matrix = weight.matrix if isinstance(weight, DenseWeight) else weight.dequantize()
        if cublas:
            return Product(F.linear(x, matrix, bias))
        return Product(tiled_gemm(x.new_empty(len(x), len(matrix)), x, matrix, bias, tuning))

    def _in_fp8(self, x: Tensor, weight: ScaledFp8, tuning: Tuning) -> Fp8Rows:
        if known := self._fp8_copy:
            original, copy = known
            if original is x and copy.group == fp8.group_of(weight):
                return copy
        return Fp8Rows.rounded(x, weight, tuning)
