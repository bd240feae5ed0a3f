"""A GEMM for 16-bit and FP8 weights, in which every sum has one order whatever the tile.

Tensor cores want 64 rows of a dot's first operand, but few columns of its second. So unless
`ROWS_FIRST` is set, the weights come first.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import pdl_wait
from engines.native.backends.cuda.kernels.fp8 import HEADROOM
from engines.native.weights import fp8

BLOCK = tl.constexpr(fp8.BLOCK)


@triton.jit
def widened_fp8(codes, dtype: tl.constexpr):
    """Read FP8 from its bits, since a card without FP8 arithmetic lacks the type too."""
    wide = codes.to(tl.uint16)
    bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
    return (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(dtype)


@triton.jit(do_not_specialize=["rows"])
def gemm(
    out, x, weight, x_tiles, weight_tiles, bias, x_scales, weight_scales, rows, outputs, inputs,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, EVEN: tl.constexpr,
    BLOCK_SCALES: tl.constexpr, ROWS_FIRST: tl.constexpr, STAGES: tl.constexpr,
    UNROLL: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, tiles of outputs). `EVEN` says that `STEP` divides the inputs.

    With `BLOCK_SCALES`, `STEP` is a block. FP8 on both sides without them gives an unfinished
    `Product`. Weights that are given as uint8 are FP8, and are widened to the dtype of `x`.
    `x_tiles` and `weight_tiles` are optional tensor descriptors, through which TMA reads the two.
    """
    own_rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    live, inside, steps = own_rows < rows, columns < outputs, tl.arange(0, STEP)
    weight_rows = weight + tl.minimum(columns, outputs - 1).to(tl.int64) * inputs
    pdl_wait(USE_PDL)
    weights_at = weight_rows[:, None] + steps[None, :]
    xs_at = x + own_rows.to(tl.int64)[None, :] * inputs + steps[:, None]
    total, count = tl.zeros((OUTPUTS, ROWS), tl.float32), tl.cdiv(inputs, STEP)
    if ROWS_FIRST:
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for step in tl.range(count, num_stages=STAGES, loop_unroll_factor=UNROLL):
        if x_tiles is not None:
            weights = weight_tiles.load([tl.program_id(1) * OUTPUTS, step * STEP])
            xs = x_tiles.load([tl.program_id(0) * ROWS, step * STEP]).T
        elif EVEN:
            weights, xs = tl.load(weights_at), tl.load(xs_at, live[None, :], other=0.0)
        else:
            left = steps < inputs - step * STEP
            weights = tl.load(weights_at, left[None, :], other=0.0)
            xs = tl.load(xs_at, left[:, None] & live[None, :], other=0.0)
        if weight.dtype.element_ty == tl.uint8:
            weights = widened_fp8(weights, xs.dtype)
        left_operand, right_operand = (xs.T, weights.T) if ROWS_FIRST else (weights, xs)
        if BLOCK_SCALES:
            scale = tl.load(weight_scales + tl.program_id(1) * OUTPUTS // BLOCK * count + step)
            if x_scales is not None:
                row_scales = tl.load(x_scales + step * rows + own_rows, live, other=0.0)
                scale *= row_scales[:, None] if ROWS_FIRST else row_scales[None, :]
            part = tl.dot(left_operand, right_operand, input_precision="ieee")
            total = tl.fma(part, tl.broadcast_to(scale, part.shape), total)
        else:
            total = tl.dot(left_operand, right_operand, total, input_precision="ieee")
        weights_at += STEP
        xs_at += STEP

    if ROWS_FIRST:
        total = total.T
    if not BLOCK_SCALES:
        if weight_scales is not None:
            total *= tl.load(weight_scales + columns, inside)[:, None]
        if x.dtype.element_ty == tl.float8e4nv:
            total *= 1 / HEADROOM
    if bias is not None:
        total += tl.load(bias + columns, inside)[:, None]
    at = out + own_rows.to(tl.int64)[None, :] * outputs + columns[:, None]
    tl.store(at, total, inside[:, None] & live[None, :])
