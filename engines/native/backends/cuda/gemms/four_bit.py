"""GEMMs of 4-bit weights: a kernel for few rows, and for many the plain matrix and cuBLAS."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda import unpacking
from engines.native.backends.cuda.kernels.nibbles import dequantize_4bit, gemm_4bit
from engines.native.backends.cuda.tuning import Tuning
from engines.native.weights.int4 import Int4Weight
from engines.native.weights.nf4 import Nf4Weight, levels_on
from engines.native.weights.nibbles import PLANE, RUN

FourBitWeight = Int4Weight | Nf4Weight

FEW_ROWS = 256
"""With more rows than this, expanding the matrix once costs less than doing so in every tile."""
_MAX_TILES = 2**12
"""A GEMM whose inputs are split has at most this many tiles of results."""
_EXPANDED_OUTPUTS = 64


@dataclass(frozen=True)
class FourBitTile:
    rows: int
    outputs: int
    splits: int
    """The inputs are cut into this many parts, so that every multiprocessor has work."""
    stages: int
    warps: int = 4
    scale_sums: bool = False


def has_kernels(weight: FourBitWeight) -> bool:
    """The kernels take one scale for each plane."""
    return weight.group_size % PLANE == 0 or weight.group_size >= weight.inputs


def _planes_in_a_group(weight: FourBitWeight) -> int:
    """Return how many adjacent planes of a run always have the same scale: 1, 2 or 4."""
    if len(weight.scales) == 1:
        return RUN // PLANE
    return math.gcd(weight.group_size, RUN) // PLANE


def choose_tile(x: Tensor, weight: FourBitWeight, tuning: Tuning) -> FourBitTile:
    if len(x) <= 8 and x.dtype != torch.float32 and not tuning.deterministic:
        return _one_warp_tile(weight, tuning)
    if x.dtype == torch.float32:
        rows, outputs, stages = 16, 32, 1
    else:
        rows, outputs, stages = min(max(16, next_power_of_2(len(x))), 128), 64, 4
    tiles = cdiv(len(x), rows) * cdiv(weight.outputs, outputs)
    stages = min(stages, tuning.card.shared_bytes // (RUN * (rows * x.itemsize + outputs)))
    if tuning.deterministic:
        return FourBitTile(rows, outputs, 1, stages)
    # Adding up the splits costs more the more rows there are.
    programs_each, fewest_runs = (5, 4) if rows == 16 else (2, 14)
    splits = programs_each * tuning.card.multiprocessors // tiles
    if rows == 16 and isinstance(weight, Nf4Weight):
        splits = max(splits, 2)  # Its programs take longest, so a last, thin wave costs most.
    splits = _possible_splits(splits, tiles, weight, fewest_runs)
    return FourBitTile(rows, outputs, splits, stages)


def _one_warp_tile(weight: FourBitWeight, tuning: Tuning) -> FourBitTile:
    """For very few rows a program is a single warp, which never waits for another."""
    programs_each = 18 if isinstance(weight, Nf4Weight) else 16
    tiles = cdiv(weight.outputs, 32)
    splits = programs_each * tuning.card.multiprocessors // tiles
    splits = _possible_splits(splits, tiles, weight, fewest_runs=4)
    return FourBitTile(8, 32, splits, stages=3, warps=1, scale_sums=True)


def _possible_splits(wanted: int, tiles: int, weight: FourBitWeight, fewest_runs: int) -> int:
    if tiles > _MAX_TILES:
        return 1
    return max(min(wanted, weight.inputs // (fewest_runs * RUN)), 1)


class FourBitGemm:
    def __init__(self, like: Tensor) -> None:
        self._counters = like.new_zeros(_MAX_TILES, dtype=torch.int32)

    def __call__(
        self, x: Tensor, weight: FourBitWeight, bias: Tensor | None, tuning: Tuning
    ) -> Tensor:
        """`x` must be in the order of the stored columns."""
        tile, runs = choose_tile(x, weight, tuning), cdiv(weight.inputs, RUN)
        runs_each = cdiv(runs, tile.splits)
        splits, out = cdiv(runs, runs_each), x.new_empty(len(x), weight.outputs)
        partials = x.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
        gemm_4bit[cdiv(len(x), tile.rows), cdiv(weight.outputs, tile.outputs), splits](
            out=out, x=x, bias=bias, partials=partials, counters=self._counters, rows=len(x),
            runs_each=runs_each, **self._describe(weight, tuning),
            ROWS=tile.rows, OUTPUTS=tile.outputs, SCALE_SUMS=tile.scale_sums,
            num_stages=tile.stages, num_warps=tile.warps, **tuning.launch,
        )  # fmt: skip
        return out

    def expanded(self, weight: FourBitWeight, tuning: Tuning) -> Tensor:
        """Return the plain matrix, with its columns in their stored order."""
        matrix = weight.words.new_empty(weight.outputs, weight.inputs, dtype=weight.dtype)
        dequantize_4bit[cdiv(weight.inputs, RUN), cdiv(weight.outputs, _EXPANDED_OUTPUTS)](
            matrix, **self._describe(weight, tuning), OUTPUTS=_EXPANDED_OUTPUTS
        )
        return matrix

    def _describe(self, weight: FourBitWeight, tuning: Tuning) -> dict[str, Any]:
        """Return the arguments by which both kernels take a weight."""
        levels, unpack, offset = None, None, 0.0
        in_ptx = tuning.card.runs_ptx and weight.dtype != torch.float32
        if isinstance(weight, Int4Weight):
            if in_ptx:
                unpack = unpacking.unpack_integers(weight.dtype)
                offset = unpacking.INTEGER_OFFSETS[weight.dtype]
        elif in_ptx:
            unpack = unpacking.unpack_levels(weight.levels, weight.dtype)
        else:
            levels = levels_on(weight.levels, weight.words.device)
        return {
            "words": weight.words,
            "groups": weight.groups if isinstance(weight, Int4Weight) else weight.scales,
            "levels": levels,
            "outputs": weight.outputs,
            "inputs": weight.inputs,
            "last_group": len(weight.scales) - 1,
            "GROUP": weight.group_size if len(weight.scales) > 1 else RUN,
            "PLANES": _planes_in_a_group(weight),
            "INTEGERS": isinstance(weight, Int4Weight),
            "UNPACK": unpack,
            "OFFSET": offset,
        }
