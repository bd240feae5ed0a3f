"""The fused kernels that run between the base GEMMs. Each also applies the adapters' deltas.

Their arguments from `gemm_out` to `bias` are the fields of a `Product`.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import (
    GAIN,
    B,
    factor,
    is_rescaled,
    own_or_base,
    pdl_finish,
    pdl_wait,
    record,
    rescaled,
)
from engines.native.backends.cuda.kernels.fp8 import load_row_scale, scaled
from engines.native.backends.cuda.kernels.kv_cache import store_in_cache
from engines.native.backends.cuda.kernels.lora import (
    RANK_STEP,
    finish_deltas,
    load_b,
    load_shrunk,
    start_deltas,
)


@triton.jit
def glu(
    out, gemm_out, row_scales, column_scales, bias,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """SwiGLU or GeGLU. Grid: (rows, blocks of columns)."""
    pdl_wait(USE_PDL)
    first = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, at = columns < WIDTH, gemm_out + 2 * first + columns
    gate, up = tl.load(at, mask), tl.load(at + WIDTH, mask)
    row_scale = load_row_scale(row_scales, tl.program_id(0), True)
    gate = scaled(gate, row_scale, column_scales, bias, columns, mask)
    up = scaled(up, row_scale, column_scales, bias, columns + WIDTH, mask)
    tl.store(out + first + columns, _activation(gate.to(tl.float32), GELU) * up, mask)


@triton.jit(do_not_specialize=["module", "blocks"])
def adapted_glu(
    out, gemm_out, row_scales, column_scales, bias,
    arena, shrunk, tiles, tile_count, module, blocks,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
    GELU: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (runs of `blocks` blocks of columns, tiles).

    The blocks and the steps of the rank form one loop, as Triton pipelines only the innermost.
    """
    first_block, rows = tl.program_id(0) * blocks, tl.arange(0, ROWS)[:, None]
    blocks = tl.minimum(blocks, tl.cdiv(WIDTH, COLUMNS) - first_block)
    program, programs = tl.program_id(1), tl.num_programs(1)
    for tile in tl.range(program, tl.load(tile_count), programs, num_stages=1, disable_licm=True):
        row, count, adapter, item = record(tiles, tile)
        rank0, b0 = factor(arena, adapter, module, B)
        rank1, b1 = factor(arena, adapter, module + 1, B)
        steps = tl.cdiv(tl.maximum(tl.maximum(rank0, rank1), 1), RANK_STEP)
        special = is_rescaled(arena, adapter, module) | is_rescaled(arena, adapter, module + 1)
        inputs, outputs = gemm_out + row.to(tl.int64) * (2 * WIDTH), out + row.to(tl.int64) * WIDTH
        pdl_wait(USE_PDL)
        row_scale = load_row_scale(row_scales, row + rows, rows < count)
        delta0 = tl.zeros((ROWS, COLUMNS), tl.float32)
        delta1 = tl.zeros((ROWS, COLUMNS), tl.float32)
        for turn in tl.range(blocks * steps, num_stages=STAGES):
            step = turn % steps
            columns = (first_block + turn // steps) * COLUMNS + tl.arange(0, COLUMNS)
            inside = columns < WIDTH
            mask = (rows < count) & inside[None, :] & (step == steps - 1)
            at = inputs + (rows * (2 * WIDTH) + columns[None, :])
            gate, up = tl.load(at, mask), tl.load(at + WIDTH, mask)
            across, within = columns[None, :], inside[None, :]
            gate = scaled(gate, row_scale, column_scales, bias, across, within)
            up = scaled(up, row_scale, column_scales, bias, across + WIDTH, within)
            weights0 = load_b(b0, step, rank0, columns, inside, WIDTH)
            shrunk0 = load_shrunk(shrunk, item, 0, step, rank0, ROWS)
            weights1 = load_b(b1, step, rank1, columns, inside, WIDTH)
            shrunk1 = load_shrunk(shrunk, item, 1, step, rank1, ROWS)
            delta0 = tl.dot(shrunk0, weights0, delta0, input_precision="ieee")
            delta1 = tl.dot(shrunk1, weights1, delta1, input_precision="ieee")
            if step == steps - 1:
                if special:
                    spread = tl.broadcast_to(columns[None, :], (ROWS, COLUMNS))
                    gate = rescaled(gate, arena, adapter, module, spread, mask)
                    up = rescaled(up, arena, adapter, module + 1, spread, mask)
                result = _activation(gate + delta0, GELU) * (up + delta1)
                tl.store(outputs + (rows * WIDTH + columns[None, :]), result, mask)
                delta0, delta1 = tl.zeros_like(delta0), tl.zeros_like(delta1)
    pdl_finish(program, USE_PDL)


@triton.jit
def _activation(x, GELU: tl.constexpr):
    """SiLU and GELU's tanh approximation are both `x * sigmoid(logit)`."""
    logit = x
    if GELU:
        logit = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    # A reciprocal square root is one instruction, where a division is seven.
    root = tl.rsqrt(1 + tl.exp2(logit * -1.4426950408889634))
    return x * root * root


@triton.jit(do_not_specialize=["module", "norm_module", "cache_slots"])
def rotate_and_store(
    queries, cache, gemm_out, row_scales, column_scales, bias, rope, positions, slots,
    q_norm, k_norm, arena, shrunk, tiles, tile_count, module, norm_module, cache_slots, eps,
    key_gain, value_gain,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, OFFSET: tl.constexpr, LORA: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (the heads of q, k and v; tiles). RoPE pairs a head's first half with its second."""
    HALF: tl.constexpr = DIM // 2
    head, half, rows = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, ROWS)[:, None]
    part = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)
    inside = half < HALF
    program, programs = tl.program_id(1), tl.num_programs(1)
    for tile in tl.range(program, tl.load(tile_count), programs, num_stages=1, disable_licm=True):
        row, count, adapter, item = record(tiles, tile)
        mask = (rows < count) & inside[None, :]
        slot = tl.load(slots + row + rows, rows < count, other=0)
        angles = rope + tl.load(positions + row + rows, rows < count, other=0) * DIM + half[None, :]
        cos, sin = tl.load(angles, mask), tl.load(angles + HALF, mask)
        if LORA:
            columns = tl.where(part == 0, head, (head - HEADS) % KV_HEADS) * DIM + half
            width = tl.where(part == 0, HEADS, KV_HEADS) * DIM
            halves, masks = (columns, columns + HALF), (inside, inside)
            started = start_deltas(arena, adapter, module + part, width, halves, masks)
        pdl_wait(USE_PDL)
        at = gemm_out + (row + rows) * ((HEADS + 2 * KV_HEADS) * DIM) + head * DIM + half[None, :]
        x0, x1 = tl.load(at, mask, other=0.0), tl.load(at + HALF, mask, other=0.0)
        row_scale = load_row_scale(row_scales, row + rows, rows < count)
        across, within = head * DIM + half[None, :], inside[None, :]
        x0 = scaled(x0, row_scale, column_scales, bias, across, within)
        x1 = scaled(x1, row_scale, column_scales, bias, across + HALF, within)
        if LORA:
            delta0, delta1 = finish_deltas(started, shrunk, item, part, width, halves, masks, ROWS)
            spread = tl.broadcast_to(columns[None, :], (ROWS, BLOCK))
            x0 = rescaled(x0, arena, adapter, module + part, spread, mask) + delta0
            x1 = rescaled(x1, arena, adapter, module + part, spread + HALF, mask) + delta1
        y0, y1 = x0.to(tl.float32), x1.to(tl.float32)
        if part < 2:
            if q_norm is not None:
                weight = q_norm if part == 0 else k_norm
                if LORA:
                    weight = own_or_base(arena, adapter, norm_module + part, GAIN, weight)
                w0, w1 = tl.load(weight + half, inside), tl.load(weight + HALF + half, inside)
                w0, w1 = w0.to(tl.float32) + OFFSET, w1.to(tl.float32) + OFFSET
                unit = tl.rsqrt(_sum_in_pairs(y0 * y0 + y1 * y1) / DIM + eps)[:, None]
                y0, y1 = y0 * unit * w0[None, :], y1 * unit * w1[None, :]
            y0, y1 = y0 * cos - y1 * sin, y1 * cos + y0 * sin
        if part == 0:
            to = queries + ((row + rows) * HEADS + head) * DIM + half[None, :]
            tl.store(to, y0, mask)
            tl.store(to + HALF, y1, mask)
        else:
            place = cache + ((head - HEADS).to(tl.int64) * cache_slots + slot) * DIM + half[None, :]
            gain = tl.where(part == 1, key_gain, value_gain)
            store_in_cache(place, y0, gain, mask)
            store_in_cache(place + HALF, y1, gain, mask)
    pdl_finish(program, USE_PDL)


@triton.jit
def _sum_in_pairs(x):
    """Sum each row as a tree. The order of a plain `tl.sum` depends on the shape of the tile."""
    if x.shape[1] == 2:
        return tl.sum(x, axis=1)
    else:
        return _sum_in_pairs(tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), axis=2))
