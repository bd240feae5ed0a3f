"""Rounds activations to FP8, and applies the scales that an FP8 GEMM leaves out.

cuBLAS is fastest with one scale for each matrix. A scale for each row and one for each column
factor out of the product, so the kernel that reads the product next applies both.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import pdl_wait
from engines.native.weights import fp8

FP8_MAX = tl.constexpr(fp8.FP8_MAX)
SMALLEST_SCALE = tl.constexpr(fp8.SMALLEST_SCALE)
HEADROOM = tl.constexpr(2.0**18)
"""A product without its scales is stored divided by this, so that it fits in float16."""


@triton.jit
def store_fp8(values, scales, x, row, rows, first, WIDTH: tl.constexpr, GROUP: tl.constexpr):
    """Store `x`, which is a row from column `first` on. `scales` is [groups, rows]."""
    GROUPS: tl.constexpr = x.shape[0] // GROUP
    grouped = tl.reshape(x.to(tl.float32), (GROUPS, GROUP))
    scale = tl.maximum(tl.max(tl.abs(grouped), axis=1) / FP8_MAX, SMALLEST_SCALE)
    groups = first // GROUP + tl.arange(0, GROUPS)
    tl.store(scales + groups * rows + row, scale, groups * GROUP < WIDTH)
    columns = first + tl.arange(0, x.shape[0])
    rounded = tl.reshape(grouped * (1 / scale)[:, None], x.shape)
    tl.store(values + row.to(tl.int64) * WIDTH + columns, rounded, columns < WIDTH)


@triton.jit
def quantize_rows(
    values, scales, x,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, blocks of columns). `GROUP` adjacent columns share a scale."""
    pdl_wait(USE_PDL)
    row, first = tl.program_id(0), tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    own = tl.load(x + row.to(tl.int64) * WIDTH + columns, columns < WIDTH, other=0.0)
    store_fp8(values, scales, own, row, tl.num_programs(0), first, WIDTH, GROUP)


@triton.jit
def load_row_scale(row_scales, rows, mask):
    """Return what `scaled` needs for these rows."""
    row_scale = 1.0
    if row_scales is not None:
        row_scale = tl.load(row_scales + rows, mask, other=0.0) * HEADROOM
    return row_scale


@triton.jit
def scaled(y, row_scale, column_scales, bias, columns, mask):
    """Finish some values of a `Product`."""
    if column_scales is not None:
        y = y.to(tl.float32) * row_scale * tl.load(column_scales + columns, mask, other=0.0)
    if bias is not None:
        y = y.to(tl.float32) + tl.load(bias + columns, mask, other=0.0)
    return y


@triton.jit
def finish_product(
    values, row_scales, column_scales, bias,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Finish a `Product` in place, where no fused kernel reads it. Grid: (rows, blocks)."""
    pdl_wait(USE_PDL)
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = values + row.to(tl.int64) * WIDTH + columns, columns < WIDTH
    row_scale = load_row_scale(row_scales, row, True)
    tl.store(at, scaled(tl.load(at, mask), row_scale, column_scales, bias, columns, mask), mask)
