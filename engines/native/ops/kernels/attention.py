"""Paged attention for prompts and decoding alike."""

import triton
import triton.language as tl

from engines.native.ops.kernels.common import follow, is_last_to_finish, record

FAR_BELOW = tl.constexpr(-1e30)
"""A finite start for the running maximum: a page that a row cannot see then changes no bit."""


@triton.jit(do_not_specialize=["cache_slots", "window"])
def attend(
    out, queries, cache, tiles, tile_count, pages, partials, counters, cache_slots, window, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (KV heads, tiles, splits of the pages). `scale` includes log2(e).

    A tile is a few positions of one sequence, each with the `GROUP` query heads of one KV head.
    """
    follow(EARLY)
    head, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, count, start, first_page = record(tiles, tile)
    if tile >= tl.load(tile_count):
        return
    lanes, dims, offsets = tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :], tl.arange(0, PAGE)
    token, end = lanes // GROUP, start + count
    live = token < count
    mask = live[:, None] & (dims < DIM)
    at = (((row + token) * KV_HEADS + head) * GROUP + lanes % GROUP)[:, None] * DIM + dims
    q = tl.load(queries + at, mask, other=0.0)
    keys = cache + head.to(tl.int64) * cache_slots * DIM
    values = cache + (KV_HEADS + head).to(tl.int64) * cache_slots * DIM

    low, high = tl.maximum(start - window + 1, 0) // PAGE, tl.cdiv(end, PAGE)
    if SPLITS > 1:
        each = tl.cdiv(high - low, tl.num_programs(2))
        low += split * each
        high = tl.minimum(low + each, high)
    peak = tl.full((ROWS,), FAR_BELOW, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in range(low, high):
        page = tl.load(pages + first_page + index).to(tl.int64) * (PAGE * DIM)
        within, positions = offsets[:, None] * DIM + dims, index * PAGE + offsets
        written = (positions < end)[:, None] & (dims < DIM)  # the rest may not even be finite
        k = tl.load(keys + page + within, written, other=0.0)
        v = tl.load(values + page + within, written, other=0.0)
        behind = (start + token)[:, None] - positions[None, :]
        scores = tl.dot(q, k.T, input_precision="ieee") * scale
        scores = tl.where((behind >= 0) & (behind < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, axis=1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")

    if SPLITS == 1:
        tl.store(out + at, total / mass[:, None], mask)
    else:
        # Each split leaves [ROWS, BLOCK] sums, then its peaks and masses; the last one merges them.
        SIZE: tl.constexpr = ROWS * (BLOCK + 2)
        place, splits = tile * KV_HEADS + head, tl.num_programs(2)
        sums = partials + place * splits * SIZE + lanes[:, None] * BLOCK + dims
        peaks = partials + place * splits * SIZE + ROWS * BLOCK + lanes
        tl.store(sums + split * SIZE, total, mask)
        tl.store(peaks + split * SIZE, peak, live)
        tl.store(peaks + split * SIZE + ROWS, mass, live)
        if is_last_to_finish(counters + place, splits):
            every = tl.arange(0, SPLITS)[:, None]
            used = (every < splits) & live[None, :]
            all_peaks = tl.load(
                peaks[None, :] + every * SIZE, used, FAR_BELOW, cache_modifier=".cg"
            )
            masses = tl.load(peaks[None, :] + every * SIZE + ROWS, used, 0.0, cache_modifier=".cg")
            every_sum = sums[None, :, :] + every[:, :, None] * SIZE
            parts = tl.load(every_sum, used[:, :, None] & (dims < DIM), 0.0, cache_modifier=".cg")
            shares = tl.exp2(all_peaks - tl.max(all_peaks, axis=0)[None, :])
            merged = tl.sum(parts * shares[:, :, None], axis=0)
            tl.store(out + at, merged / tl.sum(masses * shares, axis=0)[:, None], mask)
