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
def _scale_and_zero(groups, at, dtype: tl.constexpr, INTEGERS: tl.constexpr):
    """Every load here has 32 bits, since Triton pipelines none that is narrower."""
    if not INTEGERS:
        return tl.load(groups + at), 0
    elif dtype == tl.float32:
        return tl.load(groups + 2 * at), tl.load(groups + 2 * at + 1)
    else:
        pair = tl.load(groups.to(tl.pointer_type(tl.int32)) + at)
        scale, zero = pair.to(tl.int16), (pair >> 16).to(tl.int16)
        return scale.to(dtype, bitcast=True), zero.to(dtype, bitcast=True)


@triton.jit
def _side_by_side(planes):
    """Join 1, 2 or 4 planes along the inputs."""
    if len(planes) == 1:
        return planes[0]
    else:
        left, right = (
            _side_by_side(planes[: len(planes) // 2]),
            _side_by_side(planes[len(planes) // 2 :]),
        )
        pair = tl.permute(tl.join(left, right), 0, 2, 1)
        return tl.reshape(pair, (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _read_run(
    words, groups, levels, run, columns, outputs, last_group, dtype: tl.constexpr,
    GROUP: tl.constexpr, PLANES: tl.constexpr, INTEGERS: tl.constexpr, UNPACK: tl.constexpr,
    OFFSET: tl.constexpr,
):  # fmt: skip
    """Cut [columns, RUN] of the matrix into pieces of `PLANES` planes, each within one group.

    Return each piece's values before their scale, and that scale.
    """
    rows = words + (run * outputs + columns[:, None]) * PLANE
    codes = tl.load(rows + tl.arange(0, PLANE)[None, :])
    pieces = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
    for first in tl.static_range(0, 4, PLANES):
        group = tl.minimum((run * RUN + first * PLANE) // GROUP, last_group)
        scale, zero = _scale_and_zero(groups, group * outputs + columns[:, None], dtype, INTEGERS)
        planes = ()  # type: tuple[tl.tensor, ...]
        for plane in tl.static_range(first, first + PLANES):
            planes += (_unpacked(codes, levels, plane, dtype, UNPACK),)
        values = _side_by_side(planes)
        if INTEGERS:
            values -= zero + OFFSET
        pieces += ((values, scale),)
    return pieces


@triton.jit(do_not_specialize=["rows", "last_group", "runs_each"])
def gemm_4bit(
    out, x, words, groups, levels, bias, partials, counters,
    rows, outputs, inputs, last_group, runs_each,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, PLANES: tl.constexpr,
    INTEGERS: tl.constexpr, UNPACK: tl.constexpr, OFFSET: tl.constexpr, SCALE_SUMS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, tiles of outputs, splits of the inputs, of `runs_each` runs).

    With `SCALE_SUMS`, a scale multiplies a dot's few results and not its many weights. The bits
    then differ from those that the expanded matrix gives.
    """
    own_rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    live, runs = own_rows < rows, tl.cdiv(inputs, RUN)
    split, splits = tl.program_id(2), tl.num_programs(2)
    first, end = split * runs_each, tl.minimum((split + 1) * runs_each, runs)
    read = tl.minimum(columns, outputs - 1)
    pdl_wait(USE_PDL)
    x_rows = x + own_rows.to(tl.int64)[None, :] * inputs
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for run in range(first, end):
        pieces = _read_run(
            words, groups, levels, run, read, outputs, last_group, x.dtype.element_ty,
            GROUP, PLANES, INTEGERS, UNPACK, OFFSET,
        )  # fmt: skip
        for piece in tl.static_range(len(pieces)):
            values, scale = pieces[piece]
            own = run * RUN + piece * values.shape[1] + tl.arange(0, values.shape[1])[:, None]
            xs = tl.load(x_rows + own, (own < inputs) & live[None, :], other=0.0)
            if SCALE_SUMS:
                sums = tl.dot(values, xs, input_precision="ieee")
                total = tl.fma(sums, tl.broadcast_to(scale.to(tl.float32), sums.shape), total)
            else:
                total = tl.dot(values * scale.to(values.dtype), xs, total, input_precision="ieee")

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
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, PLANES: tl.constexpr, INTEGERS: tl.constexpr,
    UNPACK: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Write the plain matrix, for cuBLAS to multiply many rows. Grid: (runs, tiles of outputs)."""
    run, columns = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    read = tl.minimum(columns, outputs - 1)
    pieces = _read_run(
        words, groups, levels, run, read, outputs, last_group, out.dtype.element_ty,
        GROUP, PLANES, INTEGERS, UNPACK, OFFSET,
    )  # fmt: skip
    for piece in tl.static_range(len(pieces)):
        values, scale = pieces[piece]
        own = run * RUN + piece * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
        mask = (columns < outputs)[:, None] & (own < inputs)
        at = out + columns.to(tl.int64)[:, None] * inputs + own
        tl.store(at, values * scale.to(values.dtype), mask)
