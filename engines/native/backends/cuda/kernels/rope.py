"""The fused kernel between the GEMM of q, k and v and attention. It also applies their deltas.

Its arguments from `gemm_out` to `bias` are the fields of a `Product`.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import (
    GAIN,
    own_or_base,
    pdl_finish,
    pdl_wait,
    record,
    rescaled,
)
from engines.native.backends.cuda.kernels.fp8 import load_row_scale, scaled
from engines.native.backends.cuda.kernels.kv_cache import store_in_cache
from engines.native.backends.cuda.kernels.lora import (
    finish_deltas,
    start_deltas,
)


@triton.jit(do_not_specialize=["module", "norm_module", "cache_slots"])
def rotate_and_store(
    queries, gates, cache, gemm_out, row_scales, column_scales, bias, rope, positions, slots,
    q_norm, k_norm, arena, shrunk, tiles, tile_count, module, norm_module, cache_slots, eps,
    key_gain, value_gain,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, OFFSET: tl.constexpr, LORA: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (the heads of q, k and v; tiles).

    A head is taken as pairs of values. RoPE pairs the two halves of its first `ROTATED` values,
    and the rest are paired too. With `gates`, every second one of q's `HEADS` goes there.
    """
    HALF: tl.constexpr = DIM // 2
    TURNED: tl.constexpr = ROTATED // 2
    head, half, rows = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, ROWS)[:, None]
    part = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)
    inside, first, second = half < HALF, half, half + HALF
    if ROTATED < DIM:
        first = half + tl.where(half < TURNED, 0, TURNED)
        second = half + tl.where(half < TURNED, TURNED, HALF)
    rotates, target, query_head = part < 2, queries, head
    QUERY_HEADS: tl.constexpr = HEADS if gates is None else HEADS // 2
    if gates is not None:
        rotates &= (part > 0) | (head % 2 == 0)
        target, query_head = tl.multiple_of(tl.where(rotates, queries, gates), 16), head // 2
    program, programs = tl.program_id(1), tl.num_programs(1)
    for tile in tl.range(program, tl.load(tile_count), programs, num_stages=1, disable_licm=True):
        row, count, adapter, item = record(tiles, tile)
        mask = (rows < count) & inside[None, :]
        slot = tl.load(slots + row + rows, rows < count, other=0)
        position = tl.load(positions + row + rows, rows < count, other=0)
        angles, turned = rope + position * ROTATED + half[None, :], mask & (half < TURNED)[None, :]
        cos, sin = tl.load(angles, turned, other=1.0), tl.load(angles + TURNED, turned, other=0.0)
        if LORA:
            column = tl.where(part == 0, head, (head - HEADS) % KV_HEADS) * DIM
            width = tl.where(part == 0, HEADS, KV_HEADS) * DIM
            halves, masks = (column + first, column + second), (inside, inside)
            started = start_deltas(arena, adapter, module + part, width, halves, masks)
        pdl_wait(USE_PDL)
        at = gemm_out + (row + rows) * ((HEADS + 2 * KV_HEADS) * DIM) + head * DIM
        x0 = tl.load(at + first[None, :], mask, other=0.0)
        x1 = tl.load(at + second[None, :], mask, other=0.0)
        row_scale = load_row_scale(row_scales, row + rows, rows < count)
        within = inside[None, :]
        x0 = scaled(x0, row_scale, column_scales, bias, head * DIM + first[None, :], within)
        x1 = scaled(x1, row_scale, column_scales, bias, head * DIM + second[None, :], within)
        if LORA:
            delta0, delta1 = finish_deltas(started, shrunk, item, part, width, halves, masks, ROWS)
            spread0 = tl.broadcast_to(halves[0][None, :], (ROWS, BLOCK))
            spread1 = tl.broadcast_to(halves[1][None, :], (ROWS, BLOCK))
            x0 = rescaled(x0, arena, adapter, module + part, spread0, mask) + delta0
            x1 = rescaled(x1, arena, adapter, module + part, spread1, mask) + delta1
        y0, y1 = x0.to(tl.float32), x1.to(tl.float32)
        if rotates:
            if q_norm is not None:
                weight = q_norm if part == 0 else k_norm
                if LORA:
                    weight = own_or_base(arena, adapter, norm_module + part, GAIN, weight)
                w0, w1 = tl.load(weight + first, inside), tl.load(weight + second, inside)
                w0, w1 = w0.to(tl.float32) + OFFSET, w1.to(tl.float32) + OFFSET
                unit = tl.rsqrt(_sum_in_pairs(y0 * y0 + y1 * y1) / DIM + eps)[:, None]
                y0, y1 = y0 * unit * w0[None, :], y1 * unit * w1[None, :]
            y0, y1 = y0 * cos - y1 * sin, y1 * cos + y0 * sin
        if part == 0:
            to = target + ((row + rows) * QUERY_HEADS + query_head) * DIM
            tl.store(to + first[None, :], y0, mask)
            tl.store(to + second[None, :], y1, mask)
        else:
            place = cache + ((head - HEADS).to(tl.int64) * cache_slots + slot) * DIM
            gain = tl.where(part == 1, key_gain, value_gain)
            store_in_cache(place + first[None, :], y0, gain, mask)
            store_in_cache(place + second[None, :], y1, gain, mask)
    pdl_finish(program, USE_PDL)


@triton.jit
def _sum_in_pairs(x):
    """Sum each row as a tree. The order of a plain `tl.sum` depends on the shape of the tile."""
    if x.shape[1] == 2:
        return tl.sum(x, axis=1)
    else:
        return _sum_in_pairs(tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), axis=2))
