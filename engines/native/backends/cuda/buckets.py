"""Fixed addresses and grids for each size of batch, so that a CUDA graph can replay any batch."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from engines.native.backends.cuda.attention_plan import AttentionPlan
from engines.native.backends.cuda.kernels.attention import TRAILER
from engines.native.backends.cuda.kernels.lora import MAX_MODULES
from engines.native.backends.cuda.tuning import DECODE_ROWS, Tuning, padded_head_dim, tile_positions
from engines.native.backends.tables import COLUMNS, COUNTED, RANK_STEP, Tables
from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVCache
from engines.native.execution.state_cache import BLOCK_TOKENS
from engines.native.execution.transfer import staged
from engines.native.weights.fp8 import FP8
from engines.native.weights.layers import Weights

ITEMS = 1024
"""The room for LoRA items, beyond one for each tile. A batch that needs more runs eagerly."""
_SPLIT_PROGRAMS = 4096
"""There is room for the sums of this many programs of decode attention whose keys are split."""
_WIDENED_VALUES = 2**27
"""There is room to widen this many values of an FP8 cache, which takes 256 MiB."""


@dataclass(frozen=True, eq=False)
class CudaBatch:
    """The tables and the scratch memory for batches of up to `rows` rows."""

    rows: int
    lora: bool
    tuning: Tuning
    attention_plan: AttentionPlan
    decode_programs: int
    """The size of decode attention's grid along its jobs. Programs loop over the rest."""
    tables: dict[str, Tensor]
    """There is a view of `buffer` for each field of `Tables`."""
    buffer: Tensor
    shrunk: Tensor
    """`shrink` leaves its result here, for the kernel that expands it."""
    shrink_sums: Tensor
    """The partial sums of `shrink`, one for each span of the inputs."""
    attention_sums: Tensor
    """The partial results of attention, one for each split of the keys."""
    widened: Tensor
    """Some pages of one layer of an FP8 cache, as prefill attention multiplies them."""
    counters: Tensor
    """They count the finished programs of `shrink`, and are zero between kernels."""

    def count_of(self, table: str) -> Tensor:
        """Return a view whose first element is the number of entries in this table."""
        return self.tables["counts"][COLUMNS * list(COUNTED).index(table) :]

    def room_of(self, table: str) -> int:
        """Return the most entries that this table can have."""
        return len(self.tables[table]) // COUNTED[table]

    def slots_of(self, group: int) -> Tensor:
        return self.tables["slots"][group * self.room_of("positions") :]

    def programs(self, per_row: int = 1) -> int:
        """Return the grid's size along its axis of tiles or items. Programs loop over the rest."""
        spare = self.tuning.spare_programs if self.lora else 0
        return int(min(cdiv(self.rows, self.tuning.tile_rows) + spare, per_row * self.rows))


def bucket_sizes(max_rows: int) -> list[int]:
    """Buckets are close together for small batches, so that padding is always a small share."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, 2048, 64)]
    sizes += range(2048, max_rows, 256)
    return [size for size in sizes if size < max_rows] + [max_rows]


class Buckets:
    """One `CudaBatch` for each bucket, with and without LoRA. They all share their memory."""

    def __init__(
        self,
        weights: Weights,
        kv_cache: KVCache,
        sizes: list[int],
        max_sequences: int,
        tune: Callable[[int], Tuning],
    ) -> None:
        self.sizes = sizes
        self._linears = list({linear.kind: linear for linear in weights.linears}.values())
        self._attentions = {attention.spec for attention in kv_cache.attentions}
        widest = max(spec.kv_heads * spec.head_dim for spec in self._attentions)
        self._page_values = 2 * widest * kv_cache.page_size
        self._kv_cache = kv_cache
        self._dtype = weights.embedding.dtype
        self.max_sequences = max_sequences
        self._tune = tune
        self._memory: dict[str, Tensor] = {}
        self._batches = {
            (rows, lora): self._build(rows, lora, ITEMS, self._memory)
            for rows in reversed(sizes)
            for lora in (True, False)
        }

    def all(self) -> list[CudaBatch]:
        """List the buckets, from the largest down."""
        return list(self._batches.values())

    def fill(self, spans: list[Span]) -> CudaBatch:
        """Choose the bucket for a batch, and upload the batch's tables."""
        rows = self.sizes[bisect.bisect_left(self.sizes, sum(span.count for span in spans))]
        lora = any(span.adapter for span in spans)
        batch, tables = self._batches[rows, lora], Tables()
        tables.add_adapters(spans, batch.tuning.tile_rows)
        page_size, parts = self._kv_cache.page_size, self._kv_cache.layout.parts
        sequences = tables.add_sequences(spans, page_size, parts, batch.room_of("positions"))
        batch.attention_plan.fill(tables, sequences)
        if self._kv_cache.recurrent:
            tables.add_states(spans, sequences)
        if len(tables.items) > len(batch.tables["items"]):
            batch = self._build(rows, lora, len(tables.items) // COLUMNS, {})
        flat = tables.flatten({name: len(view) for name, view in batch.tables.items()})
        batch.buffer[: len(flat)].copy_(staged(flat, batch.buffer.device), non_blocking=True)
        return batch

    def _build(
        self, rows: int, lora: bool, spare_items: int, memory: dict[str, Tensor]
    ) -> CudaBatch:
        tuning, like = self._tune(rows), self._kv_cache.layers[0]

        def share(name: str, size: int, dtype: torch.dtype) -> Tensor:
            if name not in memory or len(memory[name]) < size:
                memory[name] = like.new_zeros(max(size, 1), dtype=dtype)
            return memory[name]

        # Each sequence can leave one tile partly empty.
        sequences = min(rows, self.max_sequences)
        plan = self._plan_attention(tuning)
        tiles = min(rows, sequences + rows // tuning.tile_rows)
        prefill_tiles, decode_tiles = 0, min(rows, sequences + rows // plan.decode_positions)
        if plan.prefill_positions:
            prefill_tiles, decode_tiles = sequences + rows // plan.prefill_positions, sequences
        items = tiles + spare_items if lora else 0
        groups = self._kv_cache.layout.groups
        with_state = sequences if self._kv_cache.recurrent else 0
        # Every table starts on 16 bytes, as the kernels assume.
        per_row = COLUMNS * cdiv(rows, COLUMNS)
        room = {
            "counts": COLUMNS * len(COUNTED),
            "tiles": COLUMNS * tiles,
            "items": COLUMNS * items,
            "attention": COLUMNS * prefill_tiles,
            "widened_attention": COLUMNS * prefill_tiles if plan.widened_pages else 0,
            "widened_pages": COLUMNS * cdiv(plan.widened_pages, COLUMNS),
            "decodes": COUNTED["decodes"] * (decode_tiles + plan.places),
            "merges": COLUMNS * min(rows, plan.places),
            "states": COUNTED["states"] * with_state,
            "blocks": with_state and COLUMNS * min(rows, 2 * with_state + rows // BLOCK_TOKENS),
            "positions": per_row,
            "slots": groups * per_row,
            "extras": per_row,
            "pages": groups * sequences * cdiv(self._kv_cache.max_length, self._kv_cache.page_size),
        }
        buffer = share("tables", sum(room.values()), torch.int32)
        views = buffer[: sum(room.values())].split(list(room.values()))

        # For one module, `shrink` writes a block of rows by ranks for each item.
        blocks = items * tuning.tile_rows * RANK_STEP
        partial_sums = max(
            len(linear.modules) * cdiv(linear.inputs, tuning.shrink_span)
            for linear in self._linears
        )
        each_place = max(a.heads * (padded_head_dim(a) + TRAILER.value) for a in self._attentions)
        return CudaBatch(
            rows=rows,
            lora=lora,
            tuning=tuning,
            attention_plan=plan,
            decode_programs=decode_tiles + min(32 * rows, plan.parallel_jobs),
            tables=dict(zip(room, views, strict=True)),
            buffer=buffer,
            shrunk=share("shrunk", MAX_MODULES.value * blocks, self._dtype),
            shrink_sums=share("shrink", partial_sums * blocks, torch.float32),
            attention_sums=share("attention", plan.places * each_place, torch.float32),
            widened=share("widened", plan.widened_pages * self._page_values, self._dtype),
            counters=share("counters", MAX_MODULES.value * items, torch.int32),
        )

    def _plan_attention(self, tuning: Tuning) -> AttentionPlan:
        specs, prefill_rows = self._attentions, tuning.prefill_rows
        kv_heads = min(spec.kv_heads for spec in specs)
        widens = prefill_rows and self._kv_cache.dtype == FP8
        room = min(_WIDENED_VALUES // self._page_values, self._kv_cache.pages)
        return AttentionPlan(
            decode_positions=tile_positions(DECODE_ROWS, specs),
            prefill_positions=tile_positions(prefill_rows, specs) if prefill_rows else 0,
            # About three programs fit on a multiprocessor.
            parallel_jobs=cdiv(3 * tuning.card.multiprocessors, kv_heads),
            places=_SPLIT_PROGRAMS // kv_heads,
            page_size=self._kv_cache.page_size,
            widened_pages=room if widens else 0,
        )
