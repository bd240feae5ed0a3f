"""Launches the kernels of a mixture of experts for one layer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.buckets import CudaBatch
from engines.native.backends.cuda.kernels import moe as kernels
from engines.native.backends.cuda.kernels.experts import grouped_gemm, shrink_pairs
from engines.native.backends.tables import RANK_STEP
from engines.native.weights.dense import DenseWeight
from engines.native.weights.experts import Experts, TopKExperts
from engines.native.weights.fp8 import BLOCK, BlockFp8Weight, ScaledFp8
from engines.native.weights.weight import Weight

_STEP = 1024
"""The kernels that do not multiply take this many values at a time."""
_SHRINKING_PROGRAMS = 2048
"""With few pairs, each run gets a program of its own. With many, the runs are long and few."""


@dataclass(frozen=True)
class _Routing:
    """A batch's pairs, as the kernels take them."""

    expert_ids: Tensor
    order: Tensor
    starts: Tensor
    adapters: Tensor
    item_rows: Tensor
    """This and `adapters` have a value for each row. They are filled only in a batch with LoRA."""

    @property
    def top_k(self) -> int:
        return self.expert_ids.shape[1]


class _Shrunk(NamedTuple):
    """The result of `shrink_pairs`, and all that `grouped_gemm` needs to expand it."""

    arena: Tensor | None = None
    values: Tensor | None = None
    adapters: Tensor | None = None
    item_rows: Tensor | None = None
    item_size: int = 0
    first_module: int = 0


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int
    step: int
    stages: int
    warps: int = 4


class CudaMoe:
    def __init__(self, arena: Tensor, table_rows: dict[str, int]) -> None:
        self._arena = arena
        self._rows = table_rows

    def __call__(
        self, x: Tensor, expert_ids: Tensor, routing: Tensor, experts: Experts, batch: CudaBatch
    ) -> Tensor:
        sizes, (rows, top_k) = experts.sizes, expert_ids.shape
        gate, up, down = experts.modules
        pairs = _group(expert_ids.contiguous(), sizes.count, batch)
        gelu = experts.activation == "gelu"
        inner = self._project(x.contiguous(), experts.gate_up, (gate, up), pairs, batch, gelu)
        results = self._project(inner, experts.down, (down,), pairs, batch)
        out = x.new_empty(rows, sizes.hidden)
        kernels.weighted_sum[rows, cdiv(sizes.hidden, _STEP)](
            out, results, routing.contiguous(), batch.count_of("positions"), sizes.hidden, top_k,
            _STEP, **batch.tuning.launch,
        )  # fmt: skip
        return out

    def _project(
        self,
        x: Tensor,
        weight: Weight,
        modules: tuple[str, ...],
        pairs: _Routing,
        batch: CudaBatch,
        gelu: bool = False,
    ) -> Tensor:
        """Return a row for each pair. `x` has a row for each row of the batch, or for each pair.

        Two modules are the gate and the up projection, and give their gated product.
        """
        count, experts, parts = len(pairs.order), len(pairs.starts) - 1, len(modules)
        outputs, by_block = weight.outputs // (experts * parts), isinstance(weight, BlockFp8Weight)
        tile, out = _choose_tile(count, experts, x, by_block), x.new_empty(count, outputs)
        if isinstance(weight, ScaledFp8):
            matrix, scales = weight.values.view(torch.uint8), weight.scales
        else:
            assert isinstance(weight, DenseWeight)  # Other formats are refused at load.
            matrix, scales = weight.matrix, None
        shrunk = self._shrink(x, modules, pairs, batch) if batch.lora else _Shrunk()
        # Each expert can leave one tile partly empty.
        tiles = min(count, experts + count // tile.rows)
        grouped_gemm[cdiv(parts * outputs, 2 * tile.columns), tiles](
            out, x, matrix, scales, pairs.order, pairs.starts, experts, count // len(x), *shrunk,
            OUTPUTS=outputs, INPUTS=weight.inputs, PARTS=parts, TOP_K=pairs.top_k,
            EXPERTS=next_power_of_2(experts), ROWS=tile.rows, COLUMNS=tile.columns, STEP=tile.step,
            BLOCK_SCALES=by_block, GELU=gelu, num_stages=tile.stages, num_warps=tile.warps,
            **batch.tuning.launch,
        )  # fmt: skip
        return out

    def _shrink(
        self, x: Tensor, modules: tuple[str, ...], pairs: _Routing, batch: CudaBatch
    ) -> _Shrunk:
        count, item_size = len(pairs.order), batch.tuning.tile_rows * pairs.top_k * len(modules)
        values = x.new_empty(batch.room_of("items"), item_size, RANK_STEP)
        shrunk = _Shrunk(
            self._arena, values, pairs.adapters, pairs.item_rows, item_size, self._rows[modules[0]]
        )
        window = _choose_window(x)
        windows = cdiv(count, window.rows)
        runs = min(cdiv(_SHRINKING_PROGRAMS, windows), window.rows)
        shrink_pairs[windows, runs, len(modules)](
            x, pairs.order, pairs.expert_ids, batch.count_of("positions"), count // len(x), *shrunk,
            INPUTS=x.shape[1], PARTS=len(modules), TOP_K=pairs.top_k, WINDOW=window.rows,
            STEP=window.step, num_stages=window.stages, num_warps=window.warps,
            **batch.tuning.launch,
        )  # fmt: skip
        return shrunk


def route(logits: Tensor, routed: TopKExperts, batch: CudaBatch) -> tuple[Tensor, Tensor]:
    """Return each row's experts and their weights."""
    (rows, experts), top_k = logits.shape, routed.top_k
    expert_ids = logits.new_empty(rows, top_k, dtype=torch.int32)
    routing = logits.new_empty(rows, top_k, dtype=torch.float32)
    kernels.choose_experts[rows,](
        expert_ids, routing, logits, experts, top_k, next_power_of_2(experts),
        next_power_of_2(top_k), routed.renormalize, num_warps=1, **batch.tuning.launch,
    )  # fmt: skip
    return expert_ids, routing


def _group(expert_ids: Tensor, experts: int, batch: CudaBatch) -> _Routing:
    rows, top_k = expert_ids.shape
    order, starts, adapters, item_rows = (
        expert_ids.new_empty(size, dtype=torch.int32)
        for size in (rows * top_k, experts + 1, rows, rows)
    )
    warps = 4 if len(order) <= _STEP else 16
    kernels.group_by_expert[experts,](
        order, starts, expert_ids, batch.count_of("positions"), top_k, STEP=_STEP * warps // 4,
        num_warps=warps, **batch.tuning.launch,
    )  # fmt: skip
    if batch.lora:
        kernels.adapters_of_rows[batch.programs(),](
            adapters, item_rows, batch.tables["tiles"], batch.count_of("tiles"),
            batch.tuning.tile_rows, **batch.tuning.launch,
        )  # fmt: skip
    return _Routing(expert_ids, order, starts, adapters, item_rows)


def _choose_tile(pairs: int, experts: int, x: Tensor, by_block: bool) -> _Tile:
    """With blocks of FP8 scales the step sets the order of sums, so all batches have the same."""
    if x.dtype == torch.float32:
        return _Tile(16, 16, 32, stages=1)
    if pairs <= 16 * experts:
        return _Tile(16, 64, BLOCK if by_block else 64, stages=3 if by_block else 4)
    if by_block:
        return _Tile(64, 64, BLOCK, stages=3)
    return _Tile(64 if pairs <= 96 * experts else 128, 64, 64, stages=3)


def _choose_window(x: Tensor) -> _Tile:
    if x.dtype == torch.float32:
        return _Tile(16, RANK_STEP, 32, stages=1)
    return _Tile(16, RANK_STEP, 128, stages=3, warps=1)
