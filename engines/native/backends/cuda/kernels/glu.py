"""The gates that run between the base GEMMs. `adapted_glu` also applies the adapters' deltas.

The arguments from `gemm_out` to `bias` are the fields of a `Product`.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import (
    B,
    factor,
    is_rescaled,
    pdl_finish,
    pdl_wait,
    record,
    rescaled,
)
from engines.native.backends.cuda.kernels.fp8 import load_row_scale, scaled
from engines.native.backends.cuda.kernels.lora import (
    RANK_STEP,
    load_b,
    load_shrunk,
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
    tl.store(out + first + columns, activation(gate.to(tl.float32), GELU) * up, mask)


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
                result = activation(gate + delta0, GELU) * (up + delta1)
                tl.store(outputs + (rows * WIDTH + columns[None, :]), result, mask)
                delta0, delta1 = tl.zeros_like(delta0), tl.zeros_like(delta1)
    pdl_finish(program, USE_PDL)


@triton.jit
def activation(x, GELU: tl.constexpr):
    """SiLU and GELU's tanh approximation are both `x * sigmoid(logit)`."""
    logit = x
    if GELU:
        logit = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    # A reciprocal square root is one instruction, where a division is seven.
    root = tl.rsqrt(1 + tl.exp2(logit * -1.4426950408889634))
    return x * root * root


@triton.jit
def sigmoid_gate(
    out, x, gates, WIDTH: tl.constexpr, GATES: tl.constexpr, BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, blocks of columns). A row has 1 or `WIDTH` gates."""
    pdl_wait(USE_PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, at = columns < WIDTH, row * WIDTH + columns
    gate = tl.load(gates + row) if GATES == 1 else tl.load(gates + at, mask)
    tl.store(out + at, tl.load(x + at, mask) * tl.sigmoid(gate.to(tl.float32)), mask)
