"""Kernels for 4-bit weights, in the layout of `weights/nibbles.py`.

`UNPACK` is each plane's PTX from `cuda/unpacking.py`, or None where that does not serve. With
`INTEGERS`, `groups` holds scales and zero points. Without, it holds scales, and the codes pick from
`levels`.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import is_last_to_finish, pdl_wait
from engines.native.weights import nibbles

PLANE, RUN = tl.constexpr(nibbles.PLANE), tl.constexpr(nibbles.RUN)


@triton.jit
def _unpacked(words, levels, PLANE_INDEX: tl.constexpr, dtype: tl.constexpr, UNPACK: tl.constexpr):
    """Return one plane of these words as numbers, before any zero point or scale."""
    if UNPACK is not None:
        bits = tl.inline_asm_elementwise(UNPACK[PLANE_INDEX], "=r,r", [words], tl.int16, True, 2)
        return bits.to(dtype, bitcast=True)
    else:
        codes = (words.to(tl.int32) >> 4 * PLANE_INDEX) & 15
        if levels is not None:
            codes = tl.load(levels + codes)
        return codes.to(dtype)


@triton.jit
def _scaled(plane, groups, at, INTEGERS: tl.constexpr, OFFSET: tl.constexpr):
    """Every load here has 32 bits, since Triton pipelines none that is narrower."""
    if not INTEGERS:
        return plane * tl.load(groups + at).to(plane.dtype)
    elif plane.dtype == tl.float32:
        return (plane - tl.load(groups + 2 * at + 1)) * tl.load(groups + 2 * at)
    else:
        pair = tl.load(groups.to(tl.pointer_type(tl.int32)) + at)
        scale = pair.to(tl.int16).to(plane.dtype, bitcast=True)
        zero = (pair >> 16).to(tl.int16).to(plane.dtype, bitcast=True)
        return (plane - (zero + OFFSET)) * scale


@triton.jit
def _dequantized_run(
    word_rows, groups, levels, run, columns, outputs, last_group, dtype: tl.constexpr,
    GROUP: tl.constexpr, INTEGERS: tl.constexpr, UNPACK: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Return [columns, RUN] of the matrix."""
    # This many adjacent planes are always in one group.
    SHARING: tl.constexpr = 4 if GROUP // RUN * RUN == GROUP else 2 - GROUP // PLANE % 2
    words = tl.load(word_rows[:, None] + run * PLANE + tl.arange(0, PLANE)[None, :])
    planes = ()  # type: tuple[tl.tensor, ...]
    for plane in tl.static_range(4):
        group = tl.minimum((run * RUN + plane // SHARING * SHARING * PLANE) // GROUP, last_group)
        unpacked = _unpacked(words, levels, plane, dtype, UNPACK)
        planes += (_scaled(unpacked, groups, group * outputs + columns[:, None], INTEGERS, OFFSET),)
    joined = tl.join(tl.join(planes[0], planes[1]), tl.join(planes[2], planes[3]))
    return tl.reshape(tl.permute(joined, 0, 3, 2, 1), (columns.shape[0], RUN))


@triton.jit(do_not_specialize=["rows", "last_group", "runs_each"])
def gemm_4bit(
    out, x, words, groups, levels, bias, partials, counters,
    rows, outputs, inputs, last_group, runs_each,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, INTEGERS: tl.constexpr,
    UNPACK: tl.constexpr, OFFSET: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, tiles of outputs, splits of the inputs, of `runs_each` runs)."""
    own_rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    live, runs = own_rows < rows, tl.cdiv(inputs, RUN)
    split, splits = tl.program_id(2), tl.num_programs(2)
    first, end = split * runs_each, tl.minimum((split + 1) * runs_each, runs)
    read = tl.minimum(columns, outputs - 1)
    word_rows = words + read.to(tl.int64) * runs * PLANE
    pdl_wait(USE_PDL)
    x_rows = x + own_rows.to(tl.int64)[None, :] * inputs
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for run in range(first, end):
        weights = _dequantized_run(
            word_rows, groups, levels, run, read, outputs, last_group, x.dtype.element_ty,
            GROUP, INTEGERS, UNPACK, OFFSET,
        )  # fmt: skip
        of_run = tl.arange(0, RUN)[:, None] + run * RUN
        xs = tl.load(x_rows + of_run, (of_run < inputs) & live[None, :], other=0.0)
        total = tl.dot(weights, xs, total, input_precision="ieee")

    at = own_rows.to(tl.int64)[None, :] * outputs + columns[:, None]
    mask, finishes = (columns < outputs)[:, None] & live[None, :], splits == 1
    if splits > 1:
        tl.store(partials + split * rows * outputs + at, total, mask)
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        finishes = is_last_to_finish(counters + tile, splits)
        if finishes:
            total = tl.zeros_like(total)
            for other in tl.range(splits, loop_unroll_factor=4):
                part = partials + other * rows * outputs + at
                total += tl.load(part, mask, other=0.0, cache_modifier=".cg")
    if finishes:
        if bias is not None:
            total += tl.load(bias + read)[:, None]
        tl.store(out + at, total, mask)


@triton.jit(do_not_specialize=["last_group"])
def dequantize_4bit(
    out, words, groups, levels, outputs, inputs, last_group,
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, INTEGERS: tl.constexpr, UNPACK: tl.constexpr,
    OFFSET: tl.constexpr,
):  # fmt: skip
    """Write the plain matrix, for cuBLAS to multiply many rows. Grid: (runs, tiles of outputs)."""
    run, columns = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    read = tl.minimum(columns, outputs - 1)
    word_rows = words + read.to(tl.int64) * tl.num_programs(0) * PLANE
    weights = _dequantized_run(
        word_rows, groups, levels, run, read, outputs, last_group, out.dtype.element_ty,
        GROUP, INTEGERS, UNPACK, OFFSET,
    )  # fmt: skip
    of_run = tl.arange(0, RUN)[None, :] + run * RUN
    mask = (columns < outputs)[:, None] & (of_run < inputs)
    tl.store(out + columns.to(tl.int64)[:, None] * inputs + of_run, weights, mask)
