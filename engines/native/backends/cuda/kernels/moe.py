"""A mixture of experts, with no step on the host.

A *pair* is one row with one of its chosen experts, and has the number `row * top_k + choice`.
`order` lists the pairs by expert, and `starts` says where each expert's begin. Rows with one
adapter are adjacent in a batch, so within an expert the pairs are grouped by adapter too.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import A, B, factor, lookup, pdl_wait, record
from engines.native.backends.cuda.kernels.gemm import BLOCK, widened_fp8
from engines.native.backends.cuda.kernels.lora import RANK_STEP
from engines.native.lora import packing

A_STRIDE, B_STRIDE = (tl.constexpr(packing.EXPERT_FIELDS.index(f"{f}_stride")) for f in "ab")


@triton.jit
def choose_experts(
    expert_ids, routing, logits, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    CHOICES: tl.constexpr, RENORMALIZE: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (rows). Even logits that are not finite give ids of experts that exist."""
    pdl_wait(USE_PDL)
    row, every, choices = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, CHOICES)
    left = tl.load(logits + row * EXPERTS + every, every < EXPERTS, other=-float("inf"))
    left = left.to(tl.float32)
    highest = tl.max(left)
    total = tl.sum(tl.exp(left - highest))
    chosen, weights = tl.zeros((CHOICES,), tl.int32), tl.zeros((CHOICES,), tl.float32)
    for choice in tl.static_range(TOP_K):
        best = tl.max(left)
        expert = tl.min(tl.where(left == best, every, EXPERTS - 1))
        chosen = tl.where(choices == choice, expert, chosen)
        weights = tl.where(choices == choice, tl.exp(best - highest), weights)
        left = tl.where(every == expert, -float("inf"), left)
    if RENORMALIZE:
        total = tl.sum(weights)
    tl.store(expert_ids + row * TOP_K + choices, chosen, choices < TOP_K)
    tl.store(routing + row * TOP_K + choices, weights / total, choices < TOP_K)


@triton.jit
def group_by_expert(
    order, starts, expert_ids, row_count, TOP_K: tl.constexpr, STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (experts). The rows that pad a bucket get no expert."""
    pdl_wait(USE_PDL)
    expert, pairs = tl.program_id(0), tl.load(row_count) * TOP_K
    lower = tl.zeros((STEP,), tl.int32)
    for first in range(0, pairs, STEP):
        own = first + tl.arange(0, STEP)
        lower += (tl.load(expert_ids + own, own < pairs, other=expert) < expert).to(tl.int32)
    place = tl.sum(lower)
    tl.store(starts + expert, place)
    for first in range(0, pairs, STEP):
        own = first + tl.arange(0, STEP)
        chosen = tl.load(expert_ids + own, own < pairs, other=-1) == expert
        tl.store(order + place + tl.cumsum(chosen.to(tl.int32), 0) - 1, own, chosen)
        place += tl.sum(chosen.to(tl.int32))
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, place)


@triton.jit
def adapters_of_rows(adapters, tiles, tile_count, ROWS: tl.constexpr, USE_PDL: tl.constexpr):
    """Spread the table of tiles to one adapter for each row. Grid: (tiles)."""
    pdl_wait(USE_PDL)
    rows = tl.arange(0, ROWS)
    for tile in range(tl.program_id(0), tl.load(tile_count), tl.num_programs(0)):
        row, count, adapter, _ = record(tiles, tile)
        tl.store(adapters + row + rows, adapter, rows < count)


@triton.jit(do_not_specialize=["experts", "pairs_in_a_row"])
def grouped_gemm(
    out, x, weight, scales, order, starts, experts, pairs_in_a_row,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    BLOCK_SCALES: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Multiply each pair by its expert's matrix. Grid: (tiles of outputs, tiles of pairs).

    `out` has a row for each pair, and `pairs_in_a_row` of them read the same row of `x`. Weights
    that are given as uint8 are FP8, and are widened to the dtype of `x`.
    """
    pdl_wait(USE_PDL)
    every = tl.arange(0, EXPERTS)
    firsts = tl.load(starts + every, every < experts, other=0)
    ends = tl.load(starts + every + 1, every < experts, other=0)
    tiles = (ends - firsts + ROWS - 1) // ROWS
    tile, tiles_before = tl.program_id(1), tl.cumsum(tiles, 0) - tiles
    if tile >= tl.sum(tiles):
        return
    is_own = (tiles_before <= tile) & (tile < tiles_before + tiles)
    expert = tl.sum(tl.where(is_own, every, 0))
    places = tl.sum(tl.where(is_own, firsts + (tile - tiles_before) * ROWS, 0)) + tl.arange(0, ROWS)
    live = places < tl.sum(tl.where(is_own, ends, 0))
    pairs = tl.load(order + places, live, other=0)

    columns, steps = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    weight_rows = expert.to(tl.int64) * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
    weights_at = weight + weight_rows[:, None] * INPUTS + steps[None, :]
    xs_at = x + (pairs // pairs_in_a_row).to(tl.int64)[None, :] * INPUTS + steps[:, None]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for first in range(0, INPUTS, STEP):
        left = (steps < INPUTS - first) | (INPUTS % STEP == 0)
        weights = tl.load(weights_at + first, left[None, :], other=0)
        xs = tl.load(xs_at + first, left[:, None] & live[None, :], other=0.0)
        if scales is not None:
            weights = widened_fp8(weights, xs.dtype)
        if BLOCK_SCALES:
            of_rows = scales + weight_rows // BLOCK * tl.cdiv(INPUTS, BLOCK) + first // BLOCK
            total += tl.dot(weights, xs, input_precision="ieee") * tl.load(of_rows)[:, None]
        else:
            total = tl.dot(weights, xs, total, input_precision="ieee")
    if scales is not None and not BLOCK_SCALES:
        total *= tl.load(scales + weight_rows)[:, None]
    at = out + pairs.to(tl.int64)[None, :] * OUTPUTS + columns[:, None]
    tl.store(at, total, (columns < OUTPUTS)[:, None] & live[None, :])


@triton.jit(do_not_specialize=["first_module", "top_k", "pairs_in_a_row"])
def adapt_experts(
    out, x, arena, order, expert_ids, adapters, row_count, first_module, top_k, pairs_in_a_row,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, WINDOW: tl.constexpr, STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Add the deltas to a result of `grouped_gemm`. Grid: (windows of pairs, runs, modules).

    A window is some adjacent pairs of `order`, and a run is those of them that have one expert and
    one adapter. Each module has `OUTPUTS` columns of `out`.
    """
    pdl_wait(USE_PDL)
    places = tl.program_id(0) * WINDOW + tl.arange(0, WINDOW)
    live = places < tl.load(row_count) * top_k
    pairs = tl.load(order + places, live, other=0)
    earlier = tl.load(order + places - 1, live & (places % WINDOW > 0), other=0)
    own_experts, own_adapters = tl.load(expert_ids + pairs), tl.load(adapters + pairs // top_k)
    changes = own_experts != tl.load(expert_ids + earlier)
    changes |= own_adapters != tl.load(adapters + earlier // top_k)
    begins = live & (changes | (places % WINDOW == 0))
    runs = tl.cumsum(begins.to(tl.int32), 0) - 1

    part, steps = tl.program_id(2), tl.arange(0, STEP)[None, :]
    x_rows = x + (pairs // pairs_in_a_row).to(tl.int64)[:, None] * INPUTS
    out_rows = out + (pairs.to(tl.int64)[:, None] * tl.num_programs(2) + part) * OUTPUTS
    for run in range(tl.program_id(1), tl.sum(begins.to(tl.int32)), tl.num_programs(1)):
        inside = live & (runs == run)
        expert = tl.max(tl.where(inside, own_experts, 0)).to(tl.int64)
        adapter, module = tl.max(tl.where(inside, own_adapters, 0)), first_module + part
        rank, a = factor(arena, adapter, module, A)
        _, b = factor(arena, adapter, module, B)
        a += expert * lookup(arena, adapter, module, A_STRIDE) * INPUTS
        b += expert * lookup(arena, adapter, module, B_STRIDE) * OUTPUTS
        for first_rank in range(0, rank, RANK_STEP):
            ranks = first_rank + tl.arange(0, RANK_STEP)[:, None]
            shrunk = tl.zeros((WINDOW, RANK_STEP), tl.float32)
            for first in range(0, INPUTS, STEP):
                left = first + steps < INPUTS
                xs = tl.load(x_rows + first + steps, inside[:, None] & left, other=0.0)
                of_a = tl.load(a + ranks * INPUTS + first + steps, (ranks < rank) & left, other=0.0)
                shrunk = tl.dot(xs, of_a.T, shrunk, input_precision="ieee")
            narrow = shrunk.to(x.dtype.element_ty)
            for first in range(0, OUTPUTS, STEP):
                left = first + steps < OUTPUTS
                at, mask = out_rows + first + steps, inside[:, None] & left
                of_b = tl.load(
                    b + ranks * OUTPUTS + first + steps, (ranks < rank) & left, other=0.0
                )
                old = tl.load(at, mask, other=0.0).to(tl.float32)
                tl.store(at, tl.dot(narrow, of_b, old, input_precision="ieee"), mask)
            tl.debug_barrier()  # The next ranks add to what these have stored.


@triton.jit
def weighted_sum(
    out, results, routing, row_count, width, TOP_K: tl.constexpr, STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Add up each row's pairs by their routing weights. Grid: (rows, blocks of columns)."""
    pdl_wait(USE_PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    total, mask = tl.zeros((STEP,), tl.float32), (columns < width) & (row < tl.load(row_count))
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        result = tl.load(results + pair * width + columns, mask, other=0.0)
        total += result.to(tl.float32) * tl.load(routing + pair).to(tl.float32)
    tl.store(out + row * width + columns, total, columns < width)
