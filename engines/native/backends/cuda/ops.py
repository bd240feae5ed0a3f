"""The ops as Triton kernels around the base GEMMs.

LoRA's `shrink` runs on a side stream, beside the base GEMM. In the fused ops, the kernel that
reads that GEMM next also expands the delta, so LoRA adds no kernel to the main stream.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.attention import CudaAttention
from engines.native.backends.cuda.buckets import Buckets, CudaBatch
from engines.native.backends.cuda.delta_net import gated_delta
from engines.native.backends.cuda.gemms.dispatch import Gemms
from engines.native.backends.cuda.gemms.product import Product
from engines.native.backends.cuda.kernels import glu, lora, rope
from engines.native.backends.cuda.kernels.norm import add_norm
from engines.native.backends.cuda.moe import CudaMoe, route
from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVCache
from engines.native.lora.packing import table_rows
from engines.native.weights.delta_net import DeltaNet
from engines.native.weights.experts import Experts, TopKExperts
from engines.native.weights.layers import Attention, Linear, Norm, QkvProjection, Weights

ResultT = TypeVar("ResultT")

_GATE_BLOCK = 2048


class CudaOps:
    def __init__(
        self, weights: Weights, kv_cache: KVCache, arena: Tensor, buckets: Buckets
    ) -> None:
        self.buckets = buckets
        self.gemms = Gemms(weights)
        self._attention = CudaAttention(kv_cache)
        self._rows = table_rows(weights.spec)
        self._moe = CudaMoe(arena, self._rows)
        self._kv_cache = kv_cache
        self._arena = arena
        self._side = torch.cuda.Stream() if arena.is_cuda else None

    def prepare(self, spans: list[Span]) -> CudaBatch:
        return self.buckets.fill(spans)

    def linear(self, x: Tensor, linear: Linear, batch: CudaBatch) -> Tensor:
        out = self._gemm(x, linear, batch).finished(batch.tuning)
        if batch.lora:
            self._expand(out, linear, batch, rescale=True)
        return out

    def norm(self, x: Tensor, norm: Norm, batch: CudaBatch) -> Tensor:
        return self._add_norm(x.contiguous(), norm, batch)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, batch: CudaBatch) -> Tensor:
        return self._add_norm(residual, norm, batch, Product(x))

    def linear_add_rms_norm(
        self, x: Tensor, linear: Linear, residual: Tensor, norm: Norm, batch: CudaBatch
    ) -> Tensor:
        return self._add_norm(residual, norm, batch, self._gemm(x, linear, batch, residual), linear)

    def qkv_rope_store(self, x: Tensor, qkv: QkvProjection, batch: CudaBatch) -> Tensor:
        return self.gated_qkv_rope_store(x, None, qkv, batch)

    def gated_qkv_rope_store(
        self, x: Tensor, gates: Tensor | None, qkv: QkvProjection, batch: CudaBatch
    ) -> Tensor:
        spec, kv_layer, q_norm = qkv.attention.spec, qkv.attention.kv_layer, qkv.q_norm
        cache = self._kv_cache.layers[kv_layer]
        slots = batch.slots_of(self._kv_cache.layout.group_of(kv_layer))
        gemm_out = self._gemm(x, qkv.linear, batch)
        queries = x.new_empty(len(x), spec.heads * spec.head_dim)
        norms = [norm.weight if norm else None for norm in (q_norm, qkv.k_norm)]
        heads = qkv.linear.widths[0] // spec.head_dim
        rope.rotate_and_store[heads + 2 * spec.kv_heads, batch.programs()](
            queries, gates, cache, *gemm_out, qkv.rope, batch.tables["positions"], slots,
            *norms, *self._tiles(batch), self._rows[qkv.linear.modules[0]],
            self._rows[q_norm.module] if q_norm else 0, cache.shape[2],
            q_norm.spec.eps if q_norm else 0.0, *self._attention.gains(qkv.attention),
            HEADS=heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, ROTATED=qkv.rope.shape[1],
            BLOCK=max(16, next_power_of_2(spec.head_dim // 2)), ROWS=batch.tuning.tile_rows,
            OFFSET=q_norm.spec.offset if q_norm else 0.0,
            LORA=batch.lora, num_stages=1, num_warps=batch.tuning.rope_warps, **batch.tuning.launch,
        )  # fmt: skip
        return queries

    def store_kv(
        self, keys: Tensor, values: Tensor, attention: Attention, batch: CudaBatch
    ) -> None:
        self._attention.store(keys, values, attention, batch)

    def attend(self, queries: Tensor, attention: Attention, batch: CudaBatch) -> Tensor:
        queries = queries.contiguous()
        out = torch.empty_like(queries)
        prefill = partial(self._attention.prefill, out, queries, attention, batch)
        decode = partial(self._attention.decode, out, queries, attention, batch)
        if batch.attention_plan.prefill_positions:
            # One waits for arithmetic and the other for memory.
            self._side_by_side(prefill, decode)
        else:
            decode()
        return out

    def moe(
        self, x: Tensor, expert_ids: Tensor, routing: Tensor, experts: Experts, batch: CudaBatch
    ) -> Tensor:
        return self._moe(x, expert_ids, routing, experts, batch)

    def top_k_moe(self, x: Tensor, logits: Tensor, routed: TopKExperts, batch: CudaBatch) -> Tensor:
        return self._moe(x, *route(logits, routed, batch), routed.experts, batch)

    def gated_delta(self, projected: Tensor, layer: DeltaNet, batch: CudaBatch) -> Tensor:
        assert self._kv_cache.recurrent
        return gated_delta(projected, layer, self._kv_cache.recurrent, batch)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, batch: CudaBatch) -> Tensor:
        out, (rows, width) = torch.empty_like(x), x.shape
        glu.sigmoid_gate[rows, cdiv(width, _GATE_BLOCK)](
            out, x, gates, width, gates.shape[1], _GATE_BLOCK, **batch.tuning.launch
        )
        return out

    def gate_up_silu(self, x: Tensor, linear: Linear, batch: CudaBatch) -> Tensor:
        return self._gate_up(x, linear, batch, gelu=False)

    def gate_up_gelu(self, x: Tensor, linear: Linear, batch: CudaBatch) -> Tensor:
        return self._gate_up(x, linear, batch, gelu=True)

    def _gate_up(self, x: Tensor, linear: Linear, batch: CudaBatch, gelu: bool) -> Tensor:
        gemm_out, width, tuning = self._gemm(x, linear, batch), linear.widths[0], batch.tuning
        out = x.new_empty(len(x), width)
        if not batch.lora:
            glu.glu[len(x), cdiv(width, _GATE_BLOCK)](
                out, *gemm_out, WIDTH=width, BLOCK=_GATE_BLOCK, GELU=gelu, **tuning.launch
            )
            return out
        runs = cdiv(width, tuning.gate_columns * tuning.gate_blocks)
        glu.adapted_glu[runs, batch.programs()](
            out, *gemm_out, *self._tiles(batch), self._rows[linear.modules[0]], tuning.gate_blocks,
            WIDTH=width, COLUMNS=tuning.gate_columns, ROWS=tuning.tile_rows,
            STAGES=tuning.gate_stages, GELU=gelu, num_warps=tuning.gate_warps, **tuning.launch,
        )  # fmt: skip
        return out

    def _gemm(
        self, x: Tensor, linear: Linear, batch: CudaBatch, residual: Tensor | None = None
    ) -> Product:
        """Run the base GEMM, with `shrink` beside it. Given a `residual`, `expand` runs too."""
        x = x.contiguous()

        def adapt() -> None:
            self._shrink(x, linear, batch)
            if residual is not None:
                self._expand(residual, linear, batch, rescale=False)

        self.gemms.round_inputs(x, linear, batch.tuning)
        multiply = partial(self.gemms.product, x, linear, batch.tuning)
        return self._side_by_side(multiply, adapt) if batch.lora else multiply()

    def _side_by_side(self, main: Callable[[], ResultT], beside: Callable[[], None]) -> ResultT:
        """`main` is launched first, so that it never waits for room on the device."""
        if side := self._side:
            side.wait_stream(torch.cuda.current_stream())
        result = main()
        with torch.cuda.stream(side) if side else nullcontext():
            beside()
        if side:
            torch.cuda.current_stream().wait_stream(side)
        return result

    def _shrink(self, x: Tensor, linear: Linear, batch: CudaBatch) -> None:
        inputs, tuning = x.shape[1], batch.tuning
        span = min(tuning.shrink_span, max(16, next_power_of_2(inputs)))
        lora.shrink[cdiv(inputs, span), len(linear.modules), batch.programs(per_row=4)](
            x, self._arena, batch.tables["items"], batch.count_of("items"), batch.shrink_sums,
            batch.counters, batch.shrunk, self._rows[linear.modules[0]],
            INPUTS=inputs, SPAN=span, STEP=min(span, tuning.shrink_step),
            ROWS=tuning.tile_rows, num_warps=tuning.shrink_warps, num_stages=tuning.shrink_stages,
            **batch.tuning.launch,
        )  # fmt: skip

    def _expand(self, out: Tensor, linear: Linear, batch: CudaBatch, rescale: bool) -> None:
        tuning = batch.tuning
        pairs = sum(cdiv(width, 2 * tuning.expand_columns) for width in linear.widths)
        lora.expand[pairs, batch.programs()](
            out, *self._tiles(batch), self._rows[linear.modules[0]],
            WIDTHS=linear.widths, STRIDE=sum(linear.widths), COLUMNS=tuning.expand_columns,
            ROWS=tuning.tile_rows, RESCALE=rescale, num_stages=1, **tuning.launch,
        )  # fmt: skip

    def _add_norm(
        self,
        residual: Tensor,
        norm: Norm,
        batch: CudaBatch,
        addend: Product | None = None,
        base_gemm_of: Linear | None = None,
    ) -> Tensor:
        out, spec, width = torch.empty_like(residual), norm.spec, residual.shape[-1]
        vectors, block = residual.numel() // width, next_power_of_2(width)
        # Only the fused decoders add here, and they pass the result straight to a GEMM.
        copy = self.gemms.room_for_fp8_copy(out) if addend else None
        fp8_out, fp8_scales, fp8_group = copy or (None, None, block)
        add_norm[vectors,](
            out, fp8_out, fp8_scales, residual, *(addend or [None] * len(Product._fields)),
            norm.weight, norm.bias, self._arena, batch.tables["extras"],
            self._rows[base_gemm_of.modules[0]] if base_gemm_of else 0, self._rows[norm.module],
            spec.eps, WIDTH=width, BLOCK=block, PER_ROW=vectors // len(residual),
            RESCALE=base_gemm_of is not None, OFFSET=spec.offset, CENTERED=spec.centered,
            FP8_GROUP=min(fp8_group, block), num_warps=min(16, max(1, block // 512)),
            **batch.tuning.launch,
        )  # fmt: skip
        return out

    def _tiles(self, batch: CudaBatch) -> tuple[Tensor, ...]:
        return self._arena, batch.shrunk, batch.tables["tiles"], batch.count_of("tiles")
