"""Paged attention: a kernel for prefill tiles, and one for decode tiles, whose keys may be split.

A tile is a few positions of one sequence, each with the `GROUP` query heads of one KV head. Keys
are cut into partitions at fixed positions. Each partition is summed from nothing, and they are then
folded from first to last, whether one program does that or many. So a row gets the same bits from
either kernel, split or not.

Sums are a triple: the greatest score, the sum of the weights, and the weighted sum of the values.
`scale` and `SOFTCAP` include log2(e), and `scale` includes the scale of an FP8 cache's keys.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda import attention_plan
from engines.native.backends.cuda.kernels.common import pdl_finish, pdl_wait, record

LOG2_E = tl.constexpr(1.4426950408889634)
FAR_BELOW = tl.constexpr(-1e30)
"""The running maximum starts finite, so that a page which a row cannot see changes no bit."""
TRAILER = tl.constexpr(4)
"""A split's weighted values are followed by its maximum and its sum, padded to 16 bytes."""
SHORTEST, LONGEST = tl.constexpr(attention_plan.SHORTEST), tl.constexpr(attention_plan.LONGEST)
DOUBLINGS = tl.constexpr(attention_plan.DOUBLINGS)
MERGED_AT_ONCE = tl.constexpr(4)
_FP8_TO_BF16 = tl.constexpr("""{
    .reg .b32 low, high, bias, zero;
    prmt.b32 low, $2, 0, 0x9180;  prmt.b32 high, $2, 0, 0xB3A2;
    shl.b32 low, low, 4;  shl.b32 high, high, 4;
    and.b32 low, low, 0x87F087F0;  and.b32 high, high, 0x87F087F0;
    mov.b32 bias, 0x7B807B80;  mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, low, bias, zero;  fma.rn.bf16x2 $1, high, bias, zero;
}""")
"""Hardware widens FP8 to float16 only, in which prefill attention is slower.

This extends four codes by their signs, moves their other bits to where bfloat16 has them, and
multiplies by 2**120, since the two formats' exponents have biases of 7 and 127.
"""


@triton.jit
def _tanh(x):
    """Use a series near zero, where the usual formula would cancel most of its digits."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.02, series, 1 - 2 / (1 + tl.exp2(x * LOG2_E * 2)))


@triton.jit
def _partition_end(position):
    """This is `attention_plan.partition_end`."""
    size = tl.full((), SHORTEST, tl.int32)
    for doubling in tl.static_range(DOUBLINGS):
        size = tl.where(position >= SHORTEST << doubling + 2, SHORTEST << doubling + 1, size)
    return (position | size - 1) + 1


@triton.jit
def _widened(x, dtype: tl.constexpr, RUNS_PTX: tl.constexpr):
    """If Triton sees that a small dot's operand was FP8, it reorders the sum. Assembly hides it."""
    if RUNS_PTX and x.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        codes = x.to(tl.uint8, bitcast=True)
        x = tl.inline_asm_elementwise(_FP8_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, False, 4)
    elif RUNS_PTX and x.dtype == tl.float8e4nv and dtype == tl.float16:
        x = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x.to(tl.float16)], tl.float16, False, 2
        )
    return x.to(dtype)


@triton.jit
def _no_keys(ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the sums from which `_add_keys` starts. The sum of the weights has 8 copies."""
    row_sum = tl.zeros((ROWS, 8), tl.float32)
    return tl.full((ROWS,), FAR_BELOW, tl.float32), row_sum, tl.zeros((ROWS, BLOCK), tl.float32)


@triton.jit
def _sinks_alone(sinks, heads, wanted, BLOCK: tl.constexpr):
    """Return the sums from which `_fold` starts. A sink is one more key, whose value is zero."""
    row_max = tl.full(heads.shape, FAR_BELOW, tl.float32)
    row_sum = tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        row_max = tl.where(wanted, tl.load(sinks + heads).to(tl.float32) * LOG2_E, row_max)
        row_sum = tl.where(wanted, 1.0, row_sum)
    return row_max, row_sum, tl.zeros((heads.shape[0], BLOCK), tl.float32)


@triton.jit
def _add_keys(
    sums, q, keys, values, pages, first_page, first, positions, start, end, window, scale,
    DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, SOFTCAP: tl.constexpr,
    KV_GROUPS: tl.constexpr, RUNS_PTX: tl.constexpr, ALL_VISIBLE: tl.constexpr,
):  # fmt: skip
    """Add the `KEYS` keys from `first` on. The queries' `positions` run from `start` to `end`."""
    row_max, row_sum, total = sums
    offsets, dims = tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    page = first_page + first // PAGE
    if pages is not None:
        page = tl.load(pages + page * KV_GROUPS)
    block = (page.to(tl.int64) * PAGE + first % PAGE) * DIM
    within, written = offsets[:, None] * DIM + dims, dims < DIM
    if not ALL_VISIBLE:
        written = written & (offsets < end - first)[:, None]  # The rest may not be finite.
    k = _widened(tl.load(keys + block + within, written, other=0.0), q.dtype, RUNS_PTX)
    v = _widened(tl.load(values + block + within, written, other=0.0), q.dtype, RUNS_PTX)
    scores = tl.dot(q, k.T, input_precision="ieee")
    if SOFTCAP > 0:
        scores, scale = _tanh(scores * (scale / SOFTCAP)), SOFTCAP
    if not ALL_VISIBLE and (first + KEYS > start + 1) | (first < end - window):
        behind = (positions - first)[:, None] - offsets[None, :]
        # As an unsigned number, a later key is further behind than any window.
        scores = tl.where(behind.to(tl.uint32) < window.to(tl.uint32), scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None])).to(v.dtype)
    decay = tl.exp2(row_max - new_max)[:, None]
    # The order of `tl.sum` depends on the shape of the tile, and that of a dot does not.
    ones = tl.full((KEYS, row_sum.shape[1]), 1.0, v.dtype)
    row_sum = tl.dot(weights, ones, row_sum * decay, input_precision="ieee")
    return new_max, row_sum, tl.dot(weights, v, total * decay, input_precision="ieee")


@triton.jit
def _fold(earlier, later):
    """Join two sums. Sums of no keys, on either side, change no bit of the other."""
    row_max = tl.maximum(earlier[0], later[0])
    first, second = tl.exp2(earlier[0] - row_max), tl.exp2(later[0] - row_max)
    row_sum = tl.fma(tl.max(later[1], axis=1), second, earlier[1] * first)
    return row_max, row_sum, tl.fma(later[2], second[:, None], earlier[2] * first[:, None])


@triton.jit
def _result(sums, value_scale):
    return sums[2] * (value_scale / sums[1])[:, None]


@triton.jit
def _parking_places(rows, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the offsets and the mask of a parked tile, of which `rows` rows are in use."""
    line = tl.arange(0, ROWS * BLOCK // 16)[:, None]
    row = line % (ROWS // 2) // 8 * 16 + line // (ROWS // 2) % 2 * 8 + line % 8
    return row * BLOCK + line // ROWS * 16 + tl.arange(0, 16)[None, :], row < rows


@triton.jit
def _park(at, total, rows):
    """Store a dot's result in the order of its registers, so no thread needs another's values."""
    ROWS: tl.constexpr = total.shape[0]
    BLOCK: tl.constexpr = total.shape[1]
    places, mask = _parking_places(rows, ROWS, BLOCK)
    pieces = tl.reshape(total, (ROWS // 16, 2, 8, BLOCK // 16, 2, 4, 2))
    tl.store(at + places, tl.reshape(tl.permute(pieces, 3, 1, 0, 2, 5, 4, 6), places.shape), mask)
    tl.debug_barrier()


@triton.jit
def _unpark(at, rows, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    places, mask = _parking_places(rows, ROWS, BLOCK)
    lines = tl.load(at + places, mask, other=0.0)
    pieces = tl.reshape(lines, (BLOCK // 16, 2, ROWS // 16, 8, 4, 2, 2))
    return tl.reshape(tl.permute(pieces, 2, 1, 3, 0, 5, 4, 6), (ROWS, BLOCK))


@triton.jit(do_not_specialize=["cache_slots", "window"], do_not_specialize_on_alignment=["pages"])
def attend_prefill(
    out, queries, cache, tiles, tile_count, pages, sinks, cache_slots, window, scale, value_scale,
    totals,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, SOFTCAP: tl.constexpr,
    KV_GROUPS: tl.constexpr, RUNS_PTX: tl.constexpr,
):  # fmt: skip
    """Grid: (KV heads, tiles). Without `pages`, a sequence's pages are adjacent.

    The weighted values of the earlier partitions are parked in `totals`, which is float32
    [rows, heads, BLOCK]. In registers they would leave no room for a second program.
    """
    head, tile = tl.program_id(0), tl.program_id(1)
    row, count, start, first_page = record(tiles, tile)
    if tile >= tl.load(tile_count):
        return
    tile_rows, dims, end = tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :], start + count
    token, heads = tile_rows // GROUP, head * GROUP + tile_rows % GROUP
    mask = (token < count)[:, None] & (dims < DIM)
    at = ((row + token) * (KV_HEADS * GROUP) + heads)[:, None] * DIM + dims
    q = tl.load(queries + at, mask, other=0.0)
    keys = cache + head.to(tl.int64) * cache_slots * DIM
    values = cache + (KV_HEADS + head).to(tl.int64) * cache_slots * DIM

    row_max, row_sum, _ = _sinks_alone(sinks, heads, True, BLOCK)
    lowest = tl.maximum(start - window + 1, 0) // KEYS * KEYS
    low, parked = lowest, totals + (row * KV_HEADS + head * count) * (GROUP * BLOCK)
    while low < end:
        high = tl.minimum(_partition_end(low), end)
        # Every row sees the keys before `edge`, and a loop without masks is a fifth faster.
        edge = tl.where(low < end - window, low, tl.minimum(start + 1, high) // KEYS * KEYS)
        edge, sums = tl.maximum(edge, low), _no_keys(ROWS, BLOCK)
        for first in range(low, edge, KEYS):
            sums = _add_keys(
                sums, q, keys, values, pages, first_page, first, start + token, start, end,
                window, scale, DIM, PAGE, KEYS, SOFTCAP, KV_GROUPS, RUNS_PTX, ALL_VISIBLE=True,
            )  # fmt: skip
        for first in range(edge, high, KEYS):
            sums = _add_keys(
                sums, q, keys, values, pages, first_page, first, start + token, start, end,
                window, scale, DIM, PAGE, KEYS, SOFTCAP, KV_GROUPS, RUNS_PTX, ALL_VISIBLE=False,
            )  # fmt: skip
        total = _unpark(parked, tl.where(low > lowest, count * GROUP, 0), ROWS, BLOCK)
        row_max, row_sum, total = _fold((row_max, row_sum, total), sums)
        if high < end:
            _park(parked, total, count * GROUP)
        else:
            tl.store(out + at, _result((row_max, row_sum, total), value_scale), mask)
        low = high


@triton.jit(do_not_specialize=["cache_slots", "window"], do_not_specialize_on_alignment=["pages"])
def attend_decode(
    out, queries, cache, jobs, job_count, pages, sinks, cache_slots, window, scale, value_scale,
    partials,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, SOFTCAP: tl.constexpr,
    KV_GROUPS: tl.constexpr, RUNS_PTX: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (KV heads, jobs). A job is a tile with all its keys, or with one partition of them."""
    head, tile_rows, dims = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    token, heads = tile_rows // GROUP, head * GROUP + tile_rows % GROUP
    keys = cache + head.to(tl.int64) * cache_slots * DIM
    values = cache + (KV_HEADS + head).to(tl.int64) * cache_slots * DIM
    job, total_jobs = tl.program_id(1), tl.load(job_count)
    while job < total_jobs:
        row, count, start, first_page = record(jobs, 2 * job)
        low, high, place, _ = record(jobs, 2 * job + 1)
        live = token < count
        mask = live[:, None] & (dims < DIM)
        at = ((row + token) * (KV_HEADS * GROUP) + heads)[:, None] * DIM + dims
        pdl_wait(USE_PDL)
        q = tl.load(queries + at, mask, other=0.0)

        # One loop runs through all the partitions, so that its loads never pause.
        folded, sums = _sinks_alone(sinks, heads, place < 0, BLOCK), _no_keys(ROWS, BLOCK)
        for first in range(tl.maximum(start - window + 1, low) // KEYS * KEYS, high, KEYS):
            sums = _add_keys(
                sums, q, keys, values, pages, first_page, first, start + token, start,
                start + count, window, scale, DIM, PAGE, KEYS, SOFTCAP, KV_GROUPS, RUNS_PTX,
                ALL_VISIBLE=False,
            )  # fmt: skip
            if first + KEYS == _partition_end(first):
                folded, sums = _fold(folded, sums), _no_keys(ROWS, BLOCK)
        folded = _fold(folded, sums)

        if place < 0:
            tl.store(out + at, _result(folded, value_scale), mask)
        else:
            to = partials + ((place + token) * (KV_HEADS * GROUP) + heads) * (BLOCK + TRAILER)
            tl.store(to[:, None] + dims, folded[2], live[:, None])
            tl.store(to + BLOCK, folded[0], live)
            tl.store(to + BLOCK + 1, folded[1], live)
        job += tl.num_programs(1)
    pdl_finish(tl.program_id(1), USE_PDL)


@triton.jit
def merge_splits(
    out, partials, merges, merge_count, sinks, value_scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Fold the partitions of the rows whose keys were split. Grid: (query heads, rows)."""
    heads, dims = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK)[None, :]
    merge, total_merges = tl.program_id(1), tl.load(merge_count)
    pdl_wait(USE_PDL)
    while merge < total_merges:
        row, place, stride, count = record(merges, merge)
        folded = _sinks_alone(sinks, heads, True, BLOCK)
        for first in range(0, count, MERGED_AT_ONCE):
            for index in tl.static_range(MERGED_AT_ONCE):
                at = partials + ((place + (first + index) * stride) * HEADS + heads) * (
                    BLOCK + TRAILER
                )
                used = first + index < count
                row_max = tl.load(at + BLOCK, used, other=FAR_BELOW)
                row_sum = tl.load(at[:, None] + BLOCK + 1, used, other=0.0)
                total = tl.load(at[:, None] + dims, used, other=0.0)
                folded = _fold(folded, (row_max, row_sum, total))
        to = out + (row * HEADS + heads)[:, None] * DIM + dims
        tl.store(to, _result(folded, value_scale), dims < DIM)
        merge += tl.num_programs(1)
