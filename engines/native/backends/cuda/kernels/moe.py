"""Routes rows to experts and adds up their results, with no step on the host.

A *pair* is one row with one of its chosen experts, and has the number `row * top_k + choice`.
`order` lists the pairs by expert, and `starts` says where each expert's begin. Rows with one
adapter are adjacent in a batch, so within an expert the pairs are grouped by adapter too.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import pdl_wait, record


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
def adapters_of_rows(
    adapters, item_rows, tiles, tile_count, ROWS: tl.constexpr, USE_PDL: tl.constexpr
):
    """Give each row its adapter, and its number among the rows of all items. Grid: (tiles)."""
    pdl_wait(USE_PDL)
    rows = tl.arange(0, ROWS)
    for tile in range(tl.program_id(0), tl.load(tile_count), tl.num_programs(0)):
        row, count, adapter, item = record(tiles, tile)
        tl.store(adapters + row + rows, adapter, rows < count)
        tl.store(item_rows + row + rows, item * ROWS + rows, rows < count)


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
