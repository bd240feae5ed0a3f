"""Launches our own GEMM for 16-bit and FP8 weights."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from engines.native.backends.cuda.kernels.gemm import gemm
from engines.native.backends.cuda.tuning import Tuning
from engines.native.weights.fp8 import BLOCK


@dataclass(frozen=True)
class GemmTile:
    """FP8 keeps its order of sums only if a dot is at least 64 by 16."""

    rows: int
    outputs: int
    step: int
    """The kernel reads this many inputs at a time."""
    stages: int
    warps: int = 4
    rows_first: bool = False
    """If this is true, the activations are the first operand of each dot, and not the weights."""
    unroll: int = 1
    tma: bool = False
    """If this is true, the tensor memory accelerator reads the tiles, where it can."""


def choose_tile(x: Tensor, matrix: Tensor, by_block: bool, tuning: Tuning) -> GemmTile:
    if x.dtype == torch.float32:
        return GemmTile(16, 32, BLOCK if by_block else 32, stages=1)
    # With few outputs there are too few programs to hide the wait for memory, so each must read
    # far ahead, and more so if its loop is long.
    narrow = len(matrix) < 64 * tuning.card.multiprocessors
    long = narrow and x.shape[1] > 8192
    if by_block:
        tile = _block_scaled_tile(len(x), narrow, long)
    else:
        tile = _plain_tile(len(x), x.itemsize, narrow, long)
        if tile.rows_first and len(matrix) <= tile.outputs * tuning.card.multiprocessors:
            tile = replace(tile, stages=6)  # No second program shares its multiprocessor.
    stage_bytes = tile.unroll * (tile.step * x.itemsize + 4) * (tile.rows + tile.outputs)
    return replace(tile, stages=min(tile.stages, tuning.card.shared_bytes // stage_bytes))


def _plain_tile(rows: int, itemsize: int, narrow: bool, long: bool) -> GemmTile:
    if narrow and 32 < rows <= 64 and itemsize == 2:
        return GemmTile(64, 64, 128, stages=6, rows_first=True, tma=True)
    if narrow and rows <= 256:
        tile_rows = 16 if rows <= 16 else 32 if rows <= 64 else 64
        stages = 8 if long or rows <= 16 else 4
        return GemmTile(tile_rows, 64, 256 // itemsize, stages, tma=tile_rows == 32)
    if rows <= 32:
        return GemmTile(max(16, next_power_of_2(rows)), 64, 256 // itemsize, stages=3)
    if rows <= 64:
        return GemmTile(64, 128, 128 // itemsize, stages=3, rows_first=True, tma=True)
    return GemmTile(128, 128, 128 // itemsize, stages=4, warps=8)


def _block_scaled_tile(rows: int, narrow: bool, long: bool) -> GemmTile:
    """Each block's dot is waited for, so a long loop takes several blocks in a turn."""
    if rows <= 16 and long:
        return GemmTile(16, 64, BLOCK, stages=4, unroll=4)
    if rows <= 16:
        return GemmTile(16, 64, BLOCK, stages=8 if narrow else 3)
    if rows <= 128 and long:
        return GemmTile(64, 32, BLOCK, stages=6, rows_first=True, unroll=2)
    if rows <= 256:
        return GemmTile(64, 64, BLOCK, stages=4, rows_first=True)
    return GemmTile(128, 128, BLOCK, stages=4, warps=8)


def tiled_gemm(
    out: Tensor,
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    tuning: Tuning,
    x_scales: Tensor | None = None,
    weight_scales: Tensor | None = None,
) -> Tensor:
    """Write `x @ matrix.T + bias` to `out`, and return that. Both operands must be contiguous."""
    by_block = weight_scales is not None and weight_scales.dim() == 2
    (outputs, inputs), tile = matrix.shape, choose_tile(x, matrix, by_block, tuning)
    x_tiles = weight_tiles = None
    if tile.tma and tuning.card.hopper and _suits_tma(x) and _suits_tma(matrix):
        x_tiles = TensorDescriptor.from_tensor(x, [tile.rows, tile.step])
        weight_tiles = TensorDescriptor.from_tensor(matrix, [tile.outputs, tile.step])
    gemm[cdiv(len(x), tile.rows), cdiv(outputs, tile.outputs)](
        out, x, matrix, x_tiles, weight_tiles, bias, x_scales, weight_scales,
        len(x), outputs, inputs,
        ROWS=tile.rows, OUTPUTS=tile.outputs, STEP=tile.step, EVEN=inputs % tile.step == 0,
        BLOCK_SCALES=by_block, ROWS_FIRST=tile.rows_first,
        STAGES=tile.stages, UNROLL=tile.unroll, num_warps=tile.warps, **tuning.launch,
    )  # fmt: skip
    return out


def _suits_tma(matrix: Tensor) -> bool:
    """TMA needs every row to start on 16 bytes."""
    return matrix.data_ptr() % 16 == 0 and matrix.stride(0) * matrix.itemsize % 16 == 0
