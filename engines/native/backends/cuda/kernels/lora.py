"""Mixed-rank LoRA, in the manner of SGMV's shrink and expand.

A tile is a few rows with one adapter, and an item is 16 ranks of one tile.

`shrink` leaves `x @ a.T` in `shrunk`, as [item, module, row, 16]. That is multiplied by `b`
inside whichever kernel reads the base GEMM next.
"""

import triton
import triton.language as tl

from engines.native.backends import tables
from engines.native.backends.cuda.kernels.common import (
    A,
    B,
    factor,
    is_last_to_finish,
    pdl_finish,
    pdl_wait,
    record,
    rescaled,
)

RANK_STEP = tl.constexpr(tables.RANK_STEP)
MAX_MODULES = tl.constexpr(4)
"""The most modules that one `Linear` merges, which are Gated DeltaNet's projections."""


@triton.jit
def _block(ROWS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * RANK_STEP + tl.arange(0, RANK_STEP)[None, :]


@triton.jit(do_not_specialize=["first_module"])
def shrink(
    x, arena, items, item_count, partials, counters, shrunk, first_module,
    INPUTS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (spans of the inputs, modules, items). The spans are summed in a fixed order."""
    SPANS: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    span, part, rows = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)
    program, programs = tl.program_id(2), tl.num_programs(2)
    for item in tl.range(program, tl.load(item_count), programs, num_stages=1, disable_licm=True):
        row, count, adapter, first_rank = record(items, item)
        rank, a = factor(arena, adapter, first_module + part, A)
        if first_rank < rank:
            pdl_wait(USE_PDL)
            ranks, live = first_rank + tl.arange(0, RANK_STEP), (rows < count)[:, None]
            total = tl.zeros((ROWS, RANK_STEP), tl.float32)
            for step in range(0, SPAN, STEP):
                inputs = (span * SPAN + step + tl.arange(0, STEP))[None, :]
                inside = inputs < INPUTS
                xs = tl.load(x + (row + rows)[:, None] * INPUTS + inputs, live & inside, other=0.0)
                wanted = (ranks < rank)[:, None] & inside
                weights = tl.load(a + ranks[:, None] * INPUTS + inputs, wanted, other=0.0)
                total = tl.dot(xs, weights.T, total, input_precision="ieee")
            place = item * tl.num_programs(1) + part
            mine = partials + place * (SPANS * ROWS * RANK_STEP) + _block(ROWS)
            tl.store(mine + span * (ROWS * RANK_STEP), total, live)
            if is_last_to_finish(counters + place, SPANS):
                whole = tl.zeros((ROWS, RANK_STEP), tl.float32)
                for other in tl.static_range(SPANS):
                    at = mine + other * (ROWS * RANK_STEP)
                    whole += tl.load(at, live, other=0.0, cache_modifier=".cg")
                tl.store(
                    shrunk + (item * MAX_MODULES + part) * (ROWS * RANK_STEP) + _block(ROWS), whole
                )
    pdl_finish(program, USE_PDL)


@triton.jit
def load_shrunk(shrunk, item, part, step, rank, ROWS: tl.constexpr):
    block = shrunk + ((item + step) * MAX_MODULES + part) * (ROWS * RANK_STEP) + _block(ROWS)
    return tl.load(block, step * RANK_STEP < rank, other=0.0)


@triton.jit
def load_b(b, step, rank, columns, mask, width):
    ranks = step * RANK_STEP + tl.arange(0, RANK_STEP)
    wanted = (ranks < rank)[:, None] & mask[None, :]
    return tl.load(b + ranks[:, None] * width + columns[None, :], wanted, other=0.0)


@triton.jit
def start_deltas(arena, adapter, module, width, columns, masks):
    """Read the first ranks of `b` for a pair of blocks of columns. This needs no earlier kernel."""
    rank, b = factor(arena, adapter, module, B)
    left = load_b(b, 0, rank, columns[0], masks[0], width)
    return rank, b, left, load_b(b, 0, rank, columns[1], masks[1], width)


@triton.jit
def finish_deltas(started, shrunk, item, part, width, columns, masks, ROWS: tl.constexpr):
    """Return `shrunk @ b` for the pair of blocks."""
    rank, b, left, right = started
    xs = load_shrunk(shrunk, item, part, 0, rank, ROWS)
    delta0 = tl.dot(xs, left, input_precision="ieee")
    delta1 = tl.dot(xs, right, input_precision="ieee")
    for step in range(1, tl.cdiv(rank, RANK_STEP)):
        xs = load_shrunk(shrunk, item, part, step, rank, ROWS)
        left = load_b(b, step, rank, columns[0], masks[0], width)
        right = load_b(b, step, rank, columns[1], masks[1], width)
        delta0 = tl.dot(xs, left, delta0, input_precision="ieee")
        delta1 = tl.dot(xs, right, delta1, input_precision="ieee")
    return delta0, delta1


@triton.jit
def _find_module(block, WIDTHS: tl.constexpr, BLOCK: tl.constexpr):
    """Return a block's module, its number within that, and the module's width and first column."""
    part, width, first_column = 0, WIDTHS[0], 0
    for later in tl.static_range(1, len(WIDTHS)):
        blocks = (width + BLOCK - 1) // BLOCK
        beyond = block >= blocks
        part, block = tl.where(beyond, later, part), tl.where(beyond, block - blocks, block)
        first_column += tl.where(beyond, width, 0)
        width = tl.where(beyond, WIDTHS[later], width)
    return part, block, width, first_column


@triton.jit(do_not_specialize=["module"])
def expand(
    out, arena, shrunk, tiles, tile_count, module,
    WIDTHS: tl.constexpr, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    RESCALE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Add the modules' deltas to `out`. Grid: (each module's pairs of blocks of columns, tiles).

    With `RESCALE`, `out` is their base GEMM, which gets the adapter's gain and bias too.
    Without, it is the residual, and this kernel does not have to wait for the GEMM.
    """
    part, pair, width, first_column = _find_module(tl.program_id(0), WIDTHS, 2 * COLUMNS)
    module += part
    left = pair * 2 * COLUMNS + tl.arange(0, COLUMNS)
    right, rows = left + COLUMNS, tl.arange(0, ROWS)[:, None]
    program, programs = tl.program_id(1), tl.num_programs(1)
    for tile in tl.range(program, tl.load(tile_count), programs, num_stages=1, disable_licm=True):
        row, count, adapter, item = record(tiles, tile)
        if adapter > 0:
            columns, inside = (left, right), (left < width, right < width)
            started = start_deltas(arena, adapter, module, width, columns, inside)
            pdl_wait(USE_PDL)
            at = out + (row + rows) * STRIDE + first_column + left[None, :]
            mask0 = (rows < count) & inside[0][None, :]
            mask1 = (rows < count) & inside[1][None, :]
            old0, old1 = tl.load(at, mask0), tl.load(at + COLUMNS, mask1)
            delta0, delta1 = finish_deltas(
                started, shrunk, item, part, width, columns, inside, ROWS
            )
            if RESCALE:
                spread = tl.broadcast_to(left[None, :], (ROWS, COLUMNS))
                old0 = rescaled(old0, arena, adapter, module, spread, mask0)
                old1 = rescaled(old1, arena, adapter, module, spread + COLUMNS, mask1)
            tl.store(at, old0 + delta0, mask0)
            tl.store(at + COLUMNS, old1 + delta1, mask1)
    pdl_finish(program, USE_PDL)
