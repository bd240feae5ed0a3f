"""The ops in plain PyTorch."""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.backends.reference.attention import PagedAttention, slots_of
from engines.native.backends.reference.delta_net import gated_delta
from engines.native.backends.reference.invariant import glu, sigmoid_gated
from engines.native.backends.reference.linear import ReferenceLinear, SegmentRun
from engines.native.backends.reference.moe import moe, route
from engines.native.execution.batch import Segment, Span, segment_rows
from engines.native.execution.kv_cache import KVCache, indexable
from engines.native.weights.delta_net import DeltaNet
from engines.native.weights.experts import Experts, TopKExperts
from engines.native.weights.layers import Attention, Linear, Norm, QkvProjection

BLOCK = 16
"""In deterministic mode, every matmul has this many rows and every tile this many queries."""


@dataclass(frozen=True, slots=True)
class ReferenceBatch:
    spans: list[Span]
    runs: list[SegmentRun]
    with_extras: list[Segment]
    """The segments whose adapters have gains or biases, which trained norms are."""
    positions: Tensor  # [rows]
    slots: Tensor  # [groups of the KV cache, rows]
    attend: PagedAttention
    rotations: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The rows' cosines and sines, by the `id` of their RoPE table."""


class ReferenceOps:
    def __init__(self, kv_cache: KVCache, deterministic: bool = False) -> None:
        self._block = BLOCK if deterministic else None
        self.linear_ops = ReferenceLinear(self._block)
        self._kv_cache = kv_cache

    def prepare(self, spans: list[Span]) -> ReferenceBatch:
        kv_cache, device = self._kv_cache, self._kv_cache.layers[0].device
        positions = [np.arange(span.start, span.start + span.count) for span in spans]
        slots = [
            [slots_of(span, own, kv_cache, group) for group in range(kv_cache.layout.groups)]
            for span, own in zip(spans, positions, strict=True)
        ]
        segments = segment_rows([(span.adapter, span.count) for span in spans])
        return ReferenceBatch(
            spans,
            self.linear_ops.join_segments(segments),
            [one for one in segments if one.adapter and one.adapter.packed.has_extras],
            torch.from_numpy(np.concatenate(positions)).to(device),
            torch.from_numpy(np.concatenate(slots, axis=1)).to(device),
            PagedAttention(spans, kv_cache, self._block),
        )

    def linear(self, x: Tensor, linear: Linear, batch: ReferenceBatch) -> Tensor:
        return self.linear_ops.linear(x, linear, batch.runs)

    def norm(self, x: Tensor, norm: Norm, batch: ReferenceBatch) -> Tensor:
        y = norm.spec.apply(x, norm.weight, norm.bias)
        for segment in batch.with_extras:
            if update := segment.adapter and segment.adapter.update(norm.module):
                rows = slice(segment.start, segment.end)
                weight = norm.weight if update.gain is None else update.gain
                bias = norm.bias if update.bias is None else update.bias
                y[rows] = norm.spec.apply(x[rows], weight, bias)
        return y

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, norm: Norm, batch: ReferenceBatch
    ) -> Tensor:
        residual += x
        return self.norm(residual, norm, batch)

    def linear_add_rms_norm(
        self, x: Tensor, linear: Linear, residual: Tensor, norm: Norm, batch: ReferenceBatch
    ) -> Tensor:
        return self.add_rms_norm(self.linear(x, linear, batch), residual, norm, batch)

    def qkv_rope_store(self, x: Tensor, qkv: QkvProjection, batch: ReferenceBatch) -> Tensor:
        return self._rope_store(self.linear(x, qkv.linear, batch), qkv, batch)

    def gated_qkv_rope_store(
        self, x: Tensor, gates: Tensor, qkv: QkvProjection, batch: ReferenceBatch
    ) -> Tensor:
        gated, keys, values = self.linear(x, qkv.linear, batch).split(qkv.linear.widths, dim=1)
        queries, own_gates = gated.unflatten(1, (qkv.attention.spec.heads, 2, -1)).unbind(2)
        gates.copy_(own_gates.flatten(1))
        return self._rope_store(torch.cat([queries.flatten(1), keys, values], dim=1), qkv, batch)

    def _rope_store(self, projected: Tensor, qkv: QkvProjection, batch: ReferenceBatch) -> Tensor:
        spec, width = qkv.attention.spec, qkv.rope.shape[1]
        heads = projected.view(len(projected), -1, spec.head_dim)
        queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if qkv.q_norm and qkv.k_norm:
            queries.copy_(self.norm(queries, qkv.q_norm, batch))
            keys.copy_(self.norm(keys, qkv.k_norm, batch))
        if id(qkv.rope) not in batch.rotations:
            cos, sin = qkv.rope[batch.positions][:, None].chunk(2, dim=2)
            batch.rotations[id(qkv.rope)] = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
        cos, sin = batch.rotations[id(qkv.rope)]
        rotated = heads[:, : spec.heads + spec.kv_heads, :width]
        rotated.copy_(rotated * cos + rotated.roll(width // 2, 2) * sin)
        self.store_kv(keys, values, qkv.attention, batch)
        return heads[:, : spec.heads].flatten(1)

    def store_kv(
        self, keys: Tensor, values: Tensor, attention: Attention, batch: ReferenceBatch
    ) -> None:
        kv_cache, layer = self._kv_cache, attention.kv_layer
        slots = batch.slots[kv_cache.layout.group_of(layer)]
        halves = zip(kv_cache.layers[layer], (keys, values), kv_cache.scales(layer), strict=True)
        for half, new, scale in halves:
            stored = indexable(kv_cache.as_stored(new, scale))
            indexable(half).index_copy_(1, slots, stored.transpose(0, 1))

    def attend(self, queries: Tensor, attention: Attention, batch: ReferenceBatch) -> Tensor:
        return batch.attend(queries, self._kv_cache, attention)

    def moe(
        self,
        x: Tensor,
        expert_ids: Tensor,
        routing: Tensor,
        experts: Experts,
        batch: ReferenceBatch,
    ) -> Tensor:
        segments = [segment for run in batch.runs for segment in run.segments]
        return moe(x, expert_ids, routing, experts, segments, self._block)

    def top_k_moe(
        self, x: Tensor, logits: Tensor, routed: TopKExperts, batch: ReferenceBatch
    ) -> Tensor:
        return self.moe(x, *route(logits, routed), routed.experts, batch)

    def gated_delta(self, projected: Tensor, layer: DeltaNet, batch: ReferenceBatch) -> Tensor:
        assert self._kv_cache.recurrent
        return gated_delta(projected, layer, self._kv_cache.recurrent, batch.spans)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, batch: ReferenceBatch) -> Tensor:
        return sigmoid_gated(x, gates).to(x.dtype)

    def gate_up_silu(self, x: Tensor, linear: Linear, batch: ReferenceBatch) -> Tensor:
        gate, up = self.linear(x, linear, batch).chunk(2, dim=1)
        if self._block:
            return glu(gate, up, "silu")
        return F.silu(gate).mul_(up)

    def gate_up_gelu(self, x: Tensor, linear: Linear, batch: ReferenceBatch) -> Tensor:
        gate, up = self.linear(x, linear, batch).chunk(2, dim=1)
        if self._block:
            return glu(gate, up, "gelu")
        return F.gelu(gate, approximate="tanh").mul_(up)
