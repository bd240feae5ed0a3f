"""Launches the attention kernels for one layer."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.buckets import CudaBatch
from engines.native.backends.cuda.kernels import attention as kernels
from engines.native.backends.cuda.kernels.kv_cache import store_kv, widen_pages
from engines.native.backends.cuda.tuning import padded_head_dim, tune_attention
from engines.native.execution.kv_cache import KVCache
from engines.native.weights.fp8 import FP8
from engines.native.weights.layers import Attention

_NO_WINDOW = 2**30
_LOG2_E = math.log2(math.e)
_MERGE_PROGRAMS = 8
_WIDEN_PROGRAMS = 256
_FP8_DECODE_STAGES = 7
"""A block of FP8 keys is small and slow to widen to bfloat16, so more blocks are read ahead."""


class CudaAttention:
    def __init__(self, kv_cache: KVCache) -> None:
        self._kv_cache = kv_cache

    def gains(self, attention: Attention) -> tuple[float, float]:
        """Return what keys and values are multiplied by as they are stored."""
        key_scale, value_scale = self._kv_cache.scales(attention.kv_layer)
        return 1 / key_scale, 1 / value_scale

    def store(self, keys: Tensor, values: Tensor, attention: Attention, batch: CudaBatch) -> None:
        spec, cache = attention.spec, self._kv_cache.layers[attention.kv_layer]
        slots = batch.slots_of(self._kv_cache.layout.group_of(attention.kv_layer))
        store_kv[len(keys), spec.kv_heads](
            cache, keys, values, slots, batch.count_of("positions"), cache.shape[2],
            *self.gains(attention), *keys.stride(), *values.stride(),
            KV_HEADS=spec.kv_heads, DIM=spec.head_dim, BLOCK=next_power_of_2(spec.head_dim),
            num_warps=1, **batch.tuning.launch,
        )  # fmt: skip

    def prefill(self, out: Tensor, queries: Tensor, attention: Attention, batch: CudaBatch) -> None:
        positions, stages = batch.attention_plan.prefill_positions, batch.tuning.prefill_stages
        arguments = self._arguments(queries, attention, batch, positions, stages)

        totals = out.new_empty(
            len(out), attention.spec.heads, arguments["BLOCK"], dtype=torch.float32
        )

        def attend(table: str, **changes: Any) -> None:
            kernels.attend_prefill[attention.spec.kv_heads, batch.room_of(table)](
                out, queries, tiles=batch.tables[table], tile_count=batch.count_of(table),
                totals=totals, enable_fp_fusion=False, **arguments | changes,
            )  # fmt: skip

        if batch.attention_plan.widened_pages:
            widened = self._widen(attention, batch)
            attend(
                "widened_attention",
                cache=widened,
                cache_slots=widened.shape[2],
                pages=None,
                # Triton would otherwise spend half the stages on reading the page table.
                num_stages=arguments["num_stages"] // 2 + 1,
            )
        attend("attention")

    def decode(self, out: Tensor, queries: Tensor, attention: Attention, batch: CudaBatch) -> None:
        spec, tuning = attention.spec, batch.tuning
        positions, stages = batch.attention_plan.decode_positions, tuning.decode_stages
        if self._kv_cache.dtype == FP8 and queries.dtype == torch.bfloat16:
            stages = _FP8_DECODE_STAGES
        kernels.attend_decode[spec.kv_heads, batch.decode_programs](
            out, queries, jobs=batch.tables["decodes"], job_count=batch.count_of("decodes"),
            partials=batch.attention_sums, **tuning.launch,
            **self._arguments(queries, attention, batch, positions, stages),
        )  # fmt: skip
        width, (_, value_scale) = padded_head_dim(spec), self._kv_cache.scales(attention.kv_layer)
        kernels.merge_splits[spec.heads, min(batch.rows, _MERGE_PROGRAMS)](
            out, batch.attention_sums, batch.tables["merges"], batch.count_of("merges"),
            attention.sinks, value_scale, HEADS=spec.heads, DIM=spec.head_dim, BLOCK=width,
            num_warps=cdiv(width, 128), **tuning.launch,
        )  # fmt: skip

    def _widen(self, attention: Attention, batch: CudaBatch) -> Tensor:
        """Return a small cache of 16 bits, with the pages that the batch's plan lists."""
        cache, page_size = self._kv_cache.layers[attention.kv_layer], self._kv_cache.page_size
        _, heads, cache_slots, head_dim = cache.shape
        slots = batch.attention_plan.widened_pages * page_size
        widened = batch.widened[: 2 * heads * slots * head_dim].view(2, heads, slots, head_dim)
        widen_pages[2 * heads, _WIDEN_PROGRAMS](
            widened, cache, self._pages(attention, batch), batch.tables["widened_pages"],
            batch.count_of("widened_pages"), slots, cache_slots,
            DIM=head_dim, PAGE=page_size, KV_GROUPS=self._kv_cache.layout.groups,
            BLOCK=next_power_of_2(page_size * head_dim), num_warps=8,
        )  # fmt: skip
        return widened

    def _pages(self, attention: Attention, batch: CudaBatch) -> Tensor:
        """Return the page tables from the first entry of this layer's group."""
        return batch.tables["pages"][self._kv_cache.layout.group_of(attention.kv_layer) :]

    def _arguments(
        self, queries: Tensor, attention: Attention, batch: CudaBatch, positions: int, stages: int
    ) -> dict[str, Any]:
        """Return the arguments that the prefill and the decode kernel share."""
        spec, cache = attention.spec, self._kv_cache.layers[attention.kv_layer]
        page_size = self._kv_cache.page_size
        key_scale, value_scale = self._kv_cache.scales(attention.kv_layer)
        tile = tune_attention(
            spec, positions, stages, page_size, queries.itemsize, batch.tuning.card
        )
        return {
            "cache": cache,
            "pages": self._pages(attention, batch),
            "sinks": attention.sinks,
            "cache_slots": cache.shape[2],
            "window": spec.window or _NO_WINDOW,
            "scale": spec.scale * key_scale * _LOG2_E,
            "value_scale": value_scale,
            "KV_HEADS": spec.kv_heads,
            "GROUP": spec.group,
            "DIM": spec.head_dim,
            "BLOCK": tile.width,
            "PAGE": page_size,
            "KV_GROUPS": self._kv_cache.layout.groups,
            "KEYS": tile.keys,
            "ROWS": tile.rows,
            "SOFTCAP": (spec.softcap or 0.0) * _LOG2_E,
            "RUNS_PTX": batch.tuning.card.runs_ptx,
            "num_stages": tile.stages,
            "num_warps": tile.warps,
            "maxnreg": tile.registers,
        }
