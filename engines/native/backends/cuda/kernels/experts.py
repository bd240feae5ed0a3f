"""The experts' GEMMs and their adapters. `moe.py` explains pairs and their order.

A *run* is some adjacent pairs that have one expert and one adapter. `shrink_pairs` leaves
`x @ a.T` in `shrunk`, as [item, row of its tile, choice, module, 16], and `grouped_gemm` multiplies
that by `b` before it stores its result. `lora.py` explains items and tiles.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import (
    RANK,
    A,
    B,
    factor,
    lookup,
    pdl_finish,
    pdl_wait,
)
from engines.native.backends.cuda.kernels.gemm import BLOCK, widened_fp8
from engines.native.backends.cuda.kernels.glu import activation
from engines.native.backends.cuda.kernels.lora import RANK_STEP, load_b
from engines.native.lora import packing

A_STRIDE, B_STRIDE = (tl.constexpr(packing.EXPERT_FIELDS.index(f"{f}_stride")) for f in "ab")
DELTA_STAGES = tl.constexpr(5)
"""Triton spends half of these on reading an adapter's table, and the rest on its `b`."""


@triton.jit
def _find_runs(order, places, live, expert_ids, adapters, TOP_K: tl.constexpr):
    """Number the runs of these places. Return their count too. Other pairs get the number -1."""
    first = tl.arange(0, places.shape[0]) == 0
    pairs = tl.load(order + places, live, other=0)
    earlier = tl.load(order + places - 1, live & ~first, other=0)
    own = tl.load(adapters + pairs // TOP_K, live, other=0)
    changes = own != tl.load(adapters + earlier // TOP_K)
    if expert_ids is not None:
        changes |= tl.load(expert_ids + pairs) != tl.load(expert_ids + earlier)
    begins = ((own > 0) & (changes | first)).to(tl.int32)
    return tl.where(own > 0, tl.cumsum(begins, 0) - 1, -1), tl.sum(begins), own


@triton.jit
def _shrunk_at(shrunk, item_rows, pairs, part, PARTS: tl.constexpr, TOP_K: tl.constexpr):
    """Point to the pairs' first 16 ranks for one of `PARTS` modules."""
    places = tl.load(item_rows + pairs // TOP_K) * TOP_K + pairs % TOP_K
    return shrunk + (places[:, None] * PARTS + part) * RANK_STEP + tl.arange(0, RANK_STEP)[None, :]


@triton.jit(do_not_specialize=["module", "pairs_in_a_row", "item_size"])
def shrink_pairs(
    x, order, expert_ids, row_count, pairs_in_a_row,
    arena, shrunk, adapters, item_rows, item_size, module,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, TOP_K: tl.constexpr, WINDOW: tl.constexpr,
    STEP: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (windows of `WINDOW` pairs, runs, modules). An item has `item_size` times 16 values."""
    pdl_wait(USE_PDL)
    places = tl.program_id(0) * WINDOW + tl.arange(0, WINDOW)
    live = places < tl.load(row_count) * TOP_K
    pairs = tl.load(order + places, live, other=0)
    runs, run_count, own_adapters = _find_runs(order, places, live, expert_ids, adapters, TOP_K)
    own_experts = tl.load(expert_ids + pairs)

    part, steps = tl.program_id(2), tl.arange(0, STEP)[None, :]
    x_rows = x + (pairs // pairs_in_a_row).to(tl.int64)[:, None] * INPUTS
    results = _shrunk_at(shrunk, item_rows, pairs, part, PARTS, TOP_K)
    for run in range(tl.program_id(1), run_count, tl.num_programs(1)):
        inside = runs == run
        expert = tl.max(tl.where(inside, own_experts, 0)).to(tl.int64)
        adapter = tl.max(tl.where(inside, own_adapters, 0))
        rank, a = factor(arena, adapter, module + part, A)
        a += expert * lookup(arena, adapter, module + part, A_STRIDE) * INPUTS
        for first_rank in range(0, rank, RANK_STEP):
            ranks = first_rank + tl.arange(0, RANK_STEP)[:, None]
            total = tl.zeros((WINDOW, RANK_STEP), tl.float32)
            for first in range(0, INPUTS, STEP):
                left = first + steps < INPUTS
                xs = tl.load(x_rows + first + steps, inside[:, None] & left, other=0.0)
                of_a = tl.load(a + ranks * INPUTS + first + steps, (ranks < rank) & left, other=0.0)
                total = tl.dot(xs, of_a.T, total, input_precision="ieee")
            tl.store(
                results + first_rank // RANK_STEP * item_size * RANK_STEP, total, inside[:, None]
            )


@triton.jit
def _find_tile(starts, experts, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Return this program's expert, and where its pairs begin and must end in `order`."""
    every = tl.arange(0, EXPERTS)
    firsts = tl.load(starts + every, every < experts, other=0)
    ends = tl.load(starts + every + 1, every < experts, other=0)
    tiles = (ends - firsts + ROWS - 1) // ROWS
    tile = tl.program_id(1) - (tl.cumsum(tiles, 0) - tiles)
    is_own = (tile >= 0) & (tile < tiles)
    first = tl.sum(tl.where(is_own, firsts + tile * ROWS, 0))
    return tl.sum(tl.where(is_own, every, 0)), first, tl.sum(tl.where(is_own, ends, 0))


@triton.jit
def _add_product(
    total, weight, scales, weight_rows, xs, first, left,
    INPUTS: tl.constexpr, BLOCK_SCALES: tl.constexpr,
):  # fmt: skip
    """Add the product of the inputs from `first` on, which are `xs`, with some rows of weights."""
    at = weight + weight_rows[:, None] * INPUTS + tl.arange(0, xs.shape[0])[None, :]
    weights = tl.load(at + first, left[None, :], other=0)
    if scales is not None:
        weights = widened_fp8(weights, xs.dtype)
    if BLOCK_SCALES:
        of_rows = scales + weight_rows // BLOCK * tl.cdiv(INPUTS, BLOCK) + first // BLOCK
        total += tl.dot(weights, xs, input_precision="ieee") * tl.load(of_rows)[:, None]
    else:
        total = tl.dot(weights, xs, total, input_precision="ieee")
    return total


@triton.jit
def _add_delta(
    total, arena, adapter, module, expert, step, shrunk_at, inside, columns, OUTPUTS: tl.constexpr
):
    """Add 16 ranks of one run's delta. Other pairs add zeros, which changes none of their bits."""
    rank, b = factor(arena, adapter, module, B)
    b += expert * lookup(arena, adapter, module, B_STRIDE) * OUTPUTS
    weights = load_b(b, step, rank, columns, columns < OUTPUTS, OUTPUTS)
    xs = tl.load(shrunk_at, inside[:, None] & (step * RANK_STEP < rank), other=0.0)
    return tl.dot(weights.T, xs.T, total, input_precision="ieee")


@triton.jit(do_not_specialize=["experts", "pairs_in_a_row", "item_size", "module"])
def grouped_gemm(
    out, x, weight, scales, order, starts, experts, pairs_in_a_row,
    arena, shrunk, adapters, item_rows, item_size, module,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PARTS: tl.constexpr, TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    BLOCK_SCALES: tl.constexpr, GELU: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Multiply each pair by its expert's matrix. Grid: (tiles of outputs, tiles of pairs).

    `out` has a row for each pair, and `pairs_in_a_row` of them read the same row of `x`. Weights
    that are given as uint8 are FP8, and are widened to the dtype of `x`.

    A program computes two blocks of columns. With one module they are adjacent. With two `PARTS`
    they are the same columns of the gate and the up projection, and their gated product is stored.
    """
    if shrunk is None:  # Otherwise `shrink_pairs` has waited, and may run on beside the loop below.
        pdl_wait(USE_PDL)
    expert, first_place, end = _find_tile(starts, experts, EXPERTS, ROWS)
    if first_place >= end:
        pdl_finish(tl.program_id(1), USE_PDL)
        return
    expert, places = expert.to(tl.int64), first_place + tl.arange(0, ROWS)
    live = places < end
    pairs = tl.load(order + places, live, other=0)

    SECOND: tl.constexpr = PARTS - 1  # This is the module of the second block.
    APART: tl.constexpr = 0 if SECOND else COLUMNS
    columns0 = tl.program_id(0) * (COLUMNS + APART) + tl.arange(0, COLUMNS)
    columns1, steps = columns0 + APART, tl.arange(0, STEP)
    rows0 = expert * PARTS * OUTPUTS + tl.minimum(columns0, OUTPUTS - 1)
    rows1 = (expert * PARTS + SECOND) * OUTPUTS + tl.minimum(columns1, OUTPUTS - 1)
    xs_at = x + (pairs // pairs_in_a_row).to(tl.int64)[None, :] * INPUTS + steps[:, None]
    total0, total1 = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
    for first in range(0, INPUTS, STEP):
        left = (steps < INPUTS - first) | (INPUTS % STEP == 0)
        xs = tl.load(xs_at + first, left[:, None] & live[None, :], other=0.0)
        total0 = _add_product(total0, weight, scales, rows0, xs, first, left, INPUTS, BLOCK_SCALES)
        total1 = _add_product(total1, weight, scales, rows1, xs, first, left, INPUTS, BLOCK_SCALES)
    if scales is not None and not BLOCK_SCALES:
        total0 *= tl.load(scales + rows0)[:, None]
        total1 *= tl.load(scales + rows1)[:, None]

    if shrunk is not None:
        runs, run_count, own = _find_runs(order, places, live, None, adapters, TOP_K)
        ranks = tl.maximum(
            lookup(arena, own, module, RANK), lookup(arena, own, module + SECOND, RANK)
        )
        rank_steps = tl.cdiv(tl.max(ranks), RANK_STEP)
        shrunk_at = _shrunk_at(shrunk, item_rows, pairs, 0, PARTS, TOP_K)
        pdl_wait(USE_PDL)
        # The runs and the steps of the rank form one loop, as Triton pipelines only the innermost.
        for turn in tl.range(run_count * rank_steps, num_stages=DELTA_STAGES):
            inside, step = runs == turn // rank_steps, turn % rank_steps
            adapter = tl.max(tl.where(inside, own, 0))
            at = shrunk_at + step * item_size * RANK_STEP
            total0 = _add_delta(
                total0, arena, adapter, module, expert, step, at, inside, columns0, OUTPUTS
            )
            total1 = _add_delta(
                total1, arena, adapter, module + SECOND, expert, step, at + SECOND * RANK_STEP,
                inside, columns1, OUTPUTS,
            )  # fmt: skip

    at = out + pairs.to(tl.int64)[None, :] * OUTPUTS + columns0[:, None]
    if SECOND:
        total0 = activation(total0, GELU) * total1
    else:
        tl.store(at + APART, total1, (columns1 < OUTPUTS)[:, None] & live[None, :])
    tl.store(at, total0, (columns0 < OUTPUTS)[:, None] & live[None, :])
