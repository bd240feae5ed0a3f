"""A mixture of experts in plain PyTorch, one expert at a time."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from adapters.spec import DOWN, GATE, UP
from engines.native.backends.reference.invariant import by_blocks, glu
from engines.native.execution.batch import Segment
from engines.native.weights.experts import Experts, TopKExperts


def route(logits: Tensor, routed: TopKExperts) -> tuple[Tensor, Tensor]:
    """Return each row's experts and their weights."""
    ordered, expert_ids = logits.float().sort(dim=1, descending=True, stable=True)
    compared = ordered[:, : routed.top_k] if routed.renormalize else ordered
    return expert_ids[:, : routed.top_k], compared.softmax(dim=1)[:, : routed.top_k]


def moe(
    x: Tensor,
    expert_ids: Tensor,
    routing: Tensor,
    experts: Experts,
    segments: list[Segment],
    block: int | None,
) -> Tensor:
    """`segments` are those that have an adapter. With `block`, every matmul has that many rows."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in expert_ids.unique().tolist():
        rows, choices = torch.where(expert_ids == expert)
        own = _rows_by_adapter(rows, segments)
        inputs = x[rows]
        gate, up = (_project(inputs, experts, one, expert, own, block) for one in (GATE, UP))
        y = _project(glu(gate, up, experts.activation), experts, DOWN, expert, own, block)
        out.index_add_(0, rows, y.float() * routing[rows, choices, None])
    return out.to(x.dtype)


def _rows_by_adapter(rows: Tensor, segments: list[Segment]) -> list[Segment]:
    """Return the segments as parts of `rows`, which ascend."""
    bounds = rows.new_tensor([(segment.start, segment.end) for segment in segments])
    places = torch.searchsorted(rows.contiguous(), bounds).tolist()
    return [
        Segment(segment.adapter, start, end)
        for segment, (start, end) in zip(segments, places, strict=True)
        if start < end
    ]


def _project(
    x: Tensor,
    experts: Experts,
    projection: str,
    expert: int,
    segments: list[Segment],
    block: int | None,
) -> Tensor:
    def times(rows: Tensor, matrix: Tensor) -> Tensor:
        return by_blocks(partial(F.linear, weight=matrix), rows, block)

    y = times(x, experts.matrix(projection, expert))
    for segment in segments:
        update = (
            segment.adapter.update(f"{experts.module}.{projection}") if segment.adapter else None
        )
        if update and update.a is not None and update.b is not None:
            # A factor that the experts share is stored once.
            a, b = update.a[expert % len(update.a)], update.b[expert % len(update.b)]
            rows = slice(segment.start, segment.end)
            y[rows] += times(times(x[rows], a), b.T)
    return y
