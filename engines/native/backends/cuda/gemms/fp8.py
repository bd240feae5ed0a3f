"""GEMMs of FP8 weights, with activations in FP8 or, where a card cannot do that, in 16 bits."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.gemms.product import Product
from engines.native.backends.cuda.gemms.tiled import tiled_gemm
from engines.native.backends.cuda.kernels.fp8 import HEADROOM, quantize_rows
from engines.native.backends.cuda.tuning import Tuning
from engines.native.weights.fp8 import BLOCK, FP8, BlockFp8Weight, ScaledFp8


class Fp8Rows(NamedTuple):
    """Activations in FP8."""

    values: Tensor
    scales: Tensor  # float32 [groups, rows]
    group: int
    """This many adjacent columns share a scale. It is a power of 2, which may exceed the width."""

    @classmethod
    def room_for(cls, x: Tensor, weight: ScaledFp8) -> Self:
        group = group_of(weight)
        scales = x.new_empty(cdiv(x.shape[1], group), len(x), dtype=torch.float32)
        return cls(torch.empty_like(x, dtype=FP8), scales, group)

    @classmethod
    def rounded(cls, x: Tensor, weight: ScaledFp8, tuning: Tuning) -> Self:
        rows, width = cls.room_for(x, weight), x.shape[1]
        block = max(rows.group, min(2048, next_power_of_2(width)))
        quantize_rows[len(x), cdiv(width, block)](
            rows.values, rows.scales, x, WIDTH=width, BLOCK=block, GROUP=rows.group,
            num_warps=min(16, max(1, block // 512)), **tuning.launch,
        )  # fmt: skip
        return rows


def group_of(weight: ScaledFp8) -> int:
    return int(next_power_of_2(weight.input_group))


class Fp8Gemm:
    def __init__(self, like: Tensor) -> None:
        self._one = like.new_ones((), dtype=torch.float32)
        self._headroom = self._one / HEADROOM.value

    def __call__(
        self, x: Fp8Rows, weight: ScaledFp8, bias: Tensor | None, tuning: Tuning, cublas: bool
    ) -> Product:
        out = x.values.new_empty(len(x.values), weight.outputs, dtype=weight.dtype)
        if isinstance(weight, BlockFp8Weight):
            # cuBLAS reads block scales four at a time.
            if cublas and weight.inputs % (4 * BLOCK) == 0 and len(out) % 4 == 0:
                scales = x.scales.T, weight.scales.T
                torch._scaled_mm(x.values, weight.values.T, *scales, out_dtype=out.dtype, out=out)
            else:
                tiled_gemm(out, x.values, weight.values, None, tuning, x.scales, weight.scales)
            return Product(out, bias=bias)
        if cublas:
            torch._scaled_mm(
                x.values, weight.values.T, self._one, self._headroom,
                out_dtype=out.dtype, use_fast_accum=True, out=out,
            )  # fmt: skip
        else:
            tiled_gemm(out, x.values, weight.values, None, tuning)
        return Product(out, x.scales, weight.scales, bias)


def widened_gemm(x: Tensor, weight: ScaledFp8, bias: Tensor | None, tuning: Tuning) -> Tensor:
    """Multiply without FP8 arithmetic: the kernel widens each tile of weights as it reads it."""
    out, codes = x.new_empty(len(x), weight.outputs), weight.values.view(torch.uint8)
    return tiled_gemm(out, x, codes, bias, tuning, weight_scales=weight.scales)
