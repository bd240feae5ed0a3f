"""The steps between the base products, each in one pass, with the adapters' share folded in."""

import triton
import triton.language as tl

from engines.native.ops.kernels.common import GAIN, follow, record, vector
from engines.native.ops.kernels.lora import deltas


@triton.jit(do_not_specialize=["module", "norm_module"])
def add_norm(
    out, residual, product, weight, arena, gains, module, norm_module, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One program a row. `gains` names its adapter only if that has DoRA or norms of its own."""
    columns = tl.arange(0, BLOCK)
    mask, at = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    scale = tl.load(weight + columns, mask).to(tl.float32)
    follow(EARLY)
    adapter = tl.load(gains + tl.program_id(0))
    x = tl.load(residual + at, mask, other=0.0).to(tl.float32)
    if ADD:
        y = tl.load(product + at, mask, other=0.0).to(tl.float32)
    if adapter > 0:
        scale = vector(arena, adapter, norm_module, GAIN, columns, mask, scale)
        if ADD:
            y *= vector(arena, adapter, module, GAIN, columns, mask, 1.0)
    if ADD:
        x += y
        tl.store(residual + at, x, mask)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale, mask)


@triton.jit(do_not_specialize=["module"])
def swiglu(
    out, product, arena, low, tiles, tile_count, module,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, LORA: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of columns, tiles)."""
    follow(EARLY)
    columns, rows = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, ROWS)[:, None]
    inside = columns < WIDTH
    for tile in tl.range(tl.program_id(1), tl.load(tile_count), tl.num_programs(1), num_stages=1):
        row, count, adapter, item = record(tiles, tile)
        mask, first = (rows < count) & inside[None, :], row.to(tl.int64) * WIDTH
        at = product + 2 * first + (rows * (2 * WIDTH) + columns[None, :])
        gate, up = tl.load(at, mask), tl.load(at + WIDTH, mask)
        if LORA:
            gain0 = vector(arena, adapter, module, GAIN, columns, inside, 1.0)
            gain1 = vector(arena, adapter, module + 1, GAIN, columns, inside, 1.0)
            delta0, delta1 = deltas(
                arena, low, adapter, item, module, WIDTH, 0, columns, inside, 1, columns, inside, ROWS
            )  # fmt: skip
            gate, up = gate * gain0[None, :] + delta0, up * gain1[None, :] + delta1
        gate = gate.to(tl.float32)
        tl.store(
            out + first + (rows * WIDTH + columns[None, :]), gate * tl.sigmoid(gate) * up, mask
        )


@triton.jit(do_not_specialize=["module", "norm_module", "cache_slots"])
def rotate_and_store(
    queries, cache, product, rope, positions, slots, q_norm, k_norm, arena, low, tiles, tile_count,
    module, norm_module, cache_slots, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, NORM: tl.constexpr, LORA: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: (the heads of q, k and v; tiles). RoPE pairs a head's first half with its second."""
    follow(EARLY)
    HALF: tl.constexpr = DIM // 2
    head, half, rows = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, ROWS)[:, None]
    part = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)
    inside = half < HALF
    for tile in tl.range(tl.program_id(1), tl.load(tile_count), tl.num_programs(1), num_stages=1):
        row, count, adapter, item = record(tiles, tile)
        mask = (rows < count) & inside[None, :]
        at = product + (row + rows) * ((HEADS + 2 * KV_HEADS) * DIM) + head * DIM + half[None, :]
        x0, x1 = tl.load(at, mask, other=0.0), tl.load(at + HALF, mask, other=0.0)
        slot = tl.load(slots + row + rows, rows < count, other=0)
        angles = rope + tl.load(positions + row + rows, rows < count, other=0) * DIM + half[None, :]
        cos, sin = tl.load(angles, mask), tl.load(angles + HALF, mask)
        if LORA:
            columns = tl.where(part == 0, head, (head - HEADS) % KV_HEADS) * DIM + half
            width = tl.where(part == 0, HEADS, KV_HEADS) * DIM
            gain0 = vector(arena, adapter, module + part, GAIN, columns, inside, 1.0)
            gain1 = vector(arena, adapter, module + part, GAIN, columns + HALF, inside, 1.0)
            delta0, delta1 = deltas(
                arena, low, adapter, item, module, width,
                part, columns, inside, part, columns + HALF, inside, ROWS,
            )  # fmt: skip
            x0, x1 = x0 * gain0[None, :] + delta0, x1 * gain1[None, :] + delta1
        y0, y1 = x0.to(tl.float32), x1.to(tl.float32)
        if part < 2:
            if NORM:
                weight = (q_norm if part == 0 else k_norm) + half
                w0 = tl.load(weight, inside).to(tl.float32)
                w1 = tl.load(weight + HALF, inside).to(tl.float32)
                if LORA:
                    w0 = vector(arena, adapter, norm_module + part, GAIN, half, inside, w0)
                    w1 = vector(arena, adapter, norm_module + part, GAIN, half + HALF, inside, w1)
                unit = tl.rsqrt(tl.sum(y0 * y0 + y1 * y1, axis=1) / DIM + eps)[:, None]
                y0, y1 = y0 * unit * w0[None, :], y1 * unit * w1[None, :]
            y0, y1 = y0 * cos - y1 * sin, y1 * cos + y0 * sin
        if part == 0:
            to = queries + ((row + rows) * HEADS + head) * DIM + half[None, :]
            tl.store(to, y0, mask)
            tl.store(to + HALF, y1, mask)
        else:
            to = cache + ((head - HEADS).to(tl.int64) * cache_slots + slot) * DIM + half[None, :]
            tl.store(to, y0, mask)
            tl.store(to + HALF, y1, mask)
