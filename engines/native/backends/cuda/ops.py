"""The ops as Triton kernels around cuBLAS GEMMs.

LoRA's `shrink` runs on a side stream, beside the base GEMM. In the fused ops, the kernel that
reads that GEMM next also expands the delta, so LoRA adds no kernel to the main stream.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.buckets import Buckets, CudaBatch
from engines.native.backends.cuda.kernels import attention as attention_kernels
from engines.native.backends.cuda.kernels import fused, lora
from engines.native.backends.cuda.kernels.norm import add_norm
from engines.native.backends.cuda.tuning import MAX_SPLITS, tune_attention
from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVCache
from engines.native.lora.packing import table_rows
from engines.native.weights.layers import Attention, Linear, Norm, QkvProjection, Weights

_NO_WINDOW = 2**30
_GATE_BLOCK = 2048


class CudaOps:
    def __init__(
        self, weights: Weights, kv_cache: KVCache, arena: Tensor, buckets: Buckets
    ) -> None:
        self.buckets = buckets
        self._rows = table_rows(weights.spec)
        self._kv_cache = kv_cache
        self._arena = arena
        self._side = torch.cuda.Stream() if arena.is_cuda else None

    def prepare(self, spans: list[Span]) -> CudaBatch:
        return self.buckets.fill(spans)

    def linear(self, x: Tensor, linear: Linear, batch: CudaBatch) -> Tensor:
        out = self._gemm(x, linear, batch)
        if batch.lora:
            self._expand(out, linear, batch, rescale=True)
        return out

    def norm(self, x: Tensor, norm: Norm, batch: CudaBatch) -> Tensor:
        return self._add_norm(x.contiguous(), norm, batch)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, batch: CudaBatch) -> Tensor:
        return self._add_norm(residual, norm, batch, x)

    def linear_add_rms_norm(
        self, x: Tensor, linear: Linear, residual: Tensor, norm: Norm, batch: CudaBatch
    ) -> Tensor:
        return self._add_norm(residual, norm, batch, self._gemm(x, linear, batch, residual), linear)

    def qkv_rope_store(self, x: Tensor, qkv: QkvProjection, batch: CudaBatch) -> Tensor:
        spec, tables, q_norm = qkv.attention.spec, batch.tables, qkv.q_norm
        cache = self._kv_cache.layers[qkv.attention.kv_layer]
        gemm_out = self._gemm(x, qkv.linear, batch)
        queries = x.new_empty(len(x), spec.heads * spec.head_dim)
        norms = [norm.weight if norm else x for norm in (q_norm, qkv.k_norm)]
        fused.rotate_and_store[spec.heads + 2 * spec.kv_heads, batch.programs()](
            queries, cache, gemm_out, qkv.rope, tables["positions"], tables["slots"],
            *norms, *self._tiles(batch), self._rows[qkv.linear.modules[0]],
            self._rows[q_norm.module] if q_norm else 0, cache.shape[2],
            q_norm.spec.eps if q_norm else 0.0,
            HEADS=spec.heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim,
            BLOCK=max(16, next_power_of_2(spec.head_dim // 2)), ROWS=batch.tuning.tile_rows,
            NORM=q_norm is not None, OFFSET=q_norm.spec.offset if q_norm else 0.0,
            LORA=batch.lora, num_stages=1, **_pdl(batch),
        )  # fmt: skip
        return queries

    def store_kv(
        self, keys: Tensor, values: Tensor, attention: Attention, batch: CudaBatch
    ) -> None:
        spec, cache = attention.spec, self._kv_cache.layers[attention.kv_layer]
        attention_kernels.store_kv[len(keys), spec.kv_heads](
            cache, keys, values, batch.tables["slots"], batch.count_of("slots"), cache.shape[2],
            *keys.stride(), *values.stride(),
            KV_HEADS=spec.kv_heads, DIM=spec.head_dim, BLOCK=next_power_of_2(spec.head_dim),
            num_warps=1, **_pdl(batch),
        )  # fmt: skip

    def attend(self, queries: Tensor, attention: Attention, batch: CudaBatch) -> Tensor:
        spec, tables, splits = attention.spec, batch.tables, batch.tuning.attention_splits
        queries, cache = queries.contiguous(), self._kv_cache.layers[attention.kv_layer]
        out, page_size = torch.empty_like(queries), self._kv_cache.page_size
        tile = tune_attention(batch.tuning, spec, batch.tile_positions, page_size, cache.itemsize)
        # This kernel is not launched early itself, since its long programs would crowd onto the
        # few multiprocessors that are free.
        attention_kernels.attend[spec.kv_heads, len(tables["attention"]) // 4, splits](
            out, queries, cache, tables["attention"], batch.count_of("attention"), tables["pages"],
            batch.attention_sums, queries if attention.sinks is None else attention.sinks,
            cache.shape[2], spec.window or _NO_WINDOW, spec.scale * math.log2(math.e),
            KV_HEADS=spec.kv_heads, GROUP=spec.group, DIM=spec.head_dim, BLOCK=tile.width,
            PAGE=page_size, KEYS=tile.keys, ROWS=tile.rows, SPLIT=splits > 1,
            SOFTCAP=(spec.softcap or 0.0) * math.log2(math.e), SINKS=attention.sinks is not None,
            USE_PDL=batch.tuning.use_pdl, num_stages=tile.stages, num_warps=tile.warps,
        )  # fmt: skip
        if splits > 1:
            attention_kernels.merge_splits[len(out) * spec.heads,](
                out, batch.attention_sums, splits, DIM=spec.head_dim, BLOCK=tile.width,
                MOST=MAX_SPLITS, num_warps=cdiv(tile.width, 128), **_pdl(batch),
            )  # fmt: skip
        return out

    def gate_up_silu(self, x: Tensor, linear: Linear, batch: CudaBatch) -> Tensor:
        return self._gate_up(x, linear, batch, gelu=False)

    def gate_up_gelu(self, x: Tensor, linear: Linear, batch: CudaBatch) -> Tensor:
        return self._gate_up(x, linear, batch, gelu=True)

    def _gate_up(self, x: Tensor, linear: Linear, batch: CudaBatch, gelu: bool) -> Tensor:
        gemm_out, width, tuning = self._gemm(x, linear, batch), linear.widths[0], batch.tuning
        out = x.new_empty(len(x), width)
        if not batch.lora:
            fused.glu[len(x), cdiv(width, _GATE_BLOCK)](
                out, gemm_out, WIDTH=width, BLOCK=_GATE_BLOCK, GELU=gelu, **_pdl(batch)
            )
            return out
        runs = cdiv(width, tuning.gate_columns * tuning.gate_blocks)
        fused.adapted_glu[runs, batch.programs()](
            out, gemm_out, *self._tiles(batch), self._rows[linear.modules[0]], tuning.gate_blocks,
            WIDTH=width, COLUMNS=tuning.gate_columns, ROWS=tuning.tile_rows,
            STAGES=tuning.gate_stages, GELU=gelu, **_pdl(batch),
        )  # fmt: skip
        return out

    def _gemm(
        self, x: Tensor, linear: Linear, batch: CudaBatch, residual: Tensor | None = None
    ) -> Tensor:
        """Run the base GEMM, with `shrink` beside it. Given a `residual`, `expand` runs too."""
        if not batch.lora:
            return linear.weight.matmul(x, linear.bias)
        if side := self._side:
            side.wait_stream(torch.cuda.current_stream())
        # The GEMM is launched first, so that it never waits for room on the device.
        gemm_out = linear.weight.matmul(x, linear.bias)
        with torch.cuda.stream(side) if side else nullcontext():
            self._shrink(x, linear, batch)
            if residual is not None:
                self._expand(residual, linear, batch, rescale=False)
        if side:
            torch.cuda.current_stream().wait_stream(side)
        return gemm_out

    def _shrink(self, x: Tensor, linear: Linear, batch: CudaBatch) -> None:
        inputs, tuning = x.shape[1], batch.tuning
        span = min(tuning.shrink_span, max(16, next_power_of_2(inputs)))
        lora.shrink[cdiv(inputs, span), len(linear.modules), batch.programs(per_row=4)](
            x, self._arena, batch.tables["items"], batch.count_of("items"), batch.shrink_sums,
            batch.counters, batch.shrunk, self._rows[linear.modules[0]],
            INPUTS=inputs, SPAN=span, STEP=min(span, tuning.shrink_step),
            ROWS=tuning.tile_rows, num_warps=tuning.shrink_warps, num_stages=tuning.shrink_stages,
            **_pdl(batch),
        )  # fmt: skip

    def _expand(self, out: Tensor, linear: Linear, batch: CudaBatch, rescale: bool) -> None:
        (module,), (width,), tuning = linear.modules, linear.widths, batch.tuning
        lora.expand[cdiv(width, 2 * tuning.expand_columns), batch.programs()](
            out, *self._tiles(batch), self._rows[module],
            WIDTH=width, COLUMNS=tuning.expand_columns, ROWS=tuning.tile_rows, RESCALE=rescale,
            num_stages=1, **_pdl(batch),
        )  # fmt: skip

    def _add_norm(
        self,
        residual: Tensor,
        norm: Norm,
        batch: CudaBatch,
        addend: Tensor | None = None,
        base_gemm_of: Linear | None = None,
    ) -> Tensor:
        out, spec, width = torch.empty_like(residual), norm.spec, residual.shape[-1]
        vectors, block = residual.numel() // width, next_power_of_2(width)
        add_norm[vectors,](
            out, residual, residual if addend is None else addend, norm.weight,
            norm.weight if norm.bias is None else norm.bias, self._arena, batch.tables["extras"],
            self._rows[base_gemm_of.modules[0]] if base_gemm_of else 0, self._rows[norm.module],
            spec.eps, WIDTH=width, BLOCK=block, PER_ROW=vectors // len(residual),
            ADD=addend is not None, RESCALE=base_gemm_of is not None, OFFSET=spec.offset,
            CENTERED=spec.centered, BIASED=norm.bias is not None,
            num_warps=min(16, max(1, block // 512)), **_pdl(batch),
        )  # fmt: skip
        return out

    def _tiles(self, batch: CudaBatch) -> tuple[Tensor, ...]:
        return self._arena, batch.shrunk, batch.tables["tiles"], batch.count_of("tiles")


def _pdl(batch: CudaBatch) -> dict[str, Any]:
    """Ask for programmatic dependent launch, which hides a launch behind the previous kernel."""
    return {"USE_PDL": True, "launch_pdl": True} if batch.tuning.use_pdl else {"USE_PDL": False}
