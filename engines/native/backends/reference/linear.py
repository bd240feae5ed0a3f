"""Linear layers in PyTorch, for any device: the base matmul plus each row's adapter."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from adapters.tokens import MAX_ADDED_TOKENS
from engines.native.backends.reference.gathered import FEW_ROWS, gathered_delta
from engines.native.backends.reference.invariant import by_blocks
from engines.native.execution.batch import Segment
from engines.native.lora.packing import Update
from engines.native.lora.token_rows import ADDED_HEAD
from engines.native.weights.dense import DenseWeight
from engines.native.weights.layers import Linear, Weights


def matmul_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Return a float32 result. On a GPU it is never rounded to the model's dtype."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return F.linear(x, weight).float()


def base_token_ids(tokens: Tensor, vocab: int, segments: list[Segment]) -> Tensor:
    """Return ids that the base model's tables have rows for. Its last row stands in for others."""
    if any(segment.adapter and segment.adapter.packed.vocab > vocab for segment in segments):
        return tokens.clamp(max=vocab - 1)
    return tokens


@dataclass(frozen=True, slots=True)
class SegmentRun:
    """Rows whose deltas are computed together: one segment, or several small ones gathered."""

    segments: list[Segment]
    start: int
    end: int
    gathered: bool


class ReferenceLinear:
    """With `block`, every matmul has that many rows, so no row's bits depend on the batch."""

    def __init__(self, block: int | None = None) -> None:
        self._block = block

    def join_segments(self, segments: list[Segment]) -> list[SegmentRun]:
        """Join adjacent segments that can be gathered, and drop rows that need no work."""
        runs: list[SegmentRun] = []
        for segment in segments:
            packed = segment.adapter.packed if segment.adapter else None
            if packed is None:
                continue
            simple = self._block is None and not packed.has_extras
            last = runs[-1] if runs else None
            if not simple or segment.end - segment.start > FEW_ROWS:
                runs.append(SegmentRun([segment], segment.start, segment.end, gathered=False))
            elif (
                last
                and last.gathered
                and last.end == segment.start
                and segment.end - last.start <= FEW_ROWS
            ):
                runs[-1] = SegmentRun(
                    [*last.segments, segment], last.start, segment.end, gathered=True
                )
            else:
                runs.append(SegmentRun([segment], segment.start, segment.end, gathered=True))
        return runs

    def linear(self, x: Tensor, linear: Linear, runs: list[SegmentRun]) -> Tensor:
        y = self._by_blocks(lambda rows: linear.weight.matmul(rows, linear.bias), x)
        for run in runs:
            whole = run.end - run.start == len(x)
            inputs, outputs = (t if whole else t[run.start : run.end] for t in (x, y))
            if run.gathered:
                if (delta := gathered_delta(inputs, linear, run.segments)) is not None:
                    outputs += delta
            elif adapter := run.segments[0].adapter:
                for module, out in zip(
                    linear.modules, outputs.split(linear.widths, 1), strict=True
                ):
                    if update := adapter.update(module):
                        self._adapt(out, inputs, update)
        return y

    def logits(self, x: Tensor, head: Linear, segments: list[Segment]) -> Tensor:
        y = self._base_logits(x, head)
        for segment in segments:
            if update := segment.adapter and segment.adapter.update(head.modules[0]):
                inputs, out = x[segment.start : segment.end], y[segment.start : segment.end]
                if update.rows is not None and update.token_ids is not None:
                    bias = None if head.bias is None else head.bias[update.token_ids]
                    changed = self._head_matmul(inputs, update.rows, bias)
                    out.index_copy_(1, update.token_ids, changed)
                self._adapt(out, inputs, update)
        return y

    def added_logits(self, x: Tensor, segments: list[Segment]) -> Tensor:
        """Return the logits of the ids beyond the base model's, or 0 for one without a row."""
        y = x.new_zeros(len(x), MAX_ADDED_TOKENS, dtype=torch.float32)
        for segment in segments:
            update = segment.adapter.update(ADDED_HEAD) if segment.adapter else None
            if update and update.weight is not None:
                inputs = x[segment.start : segment.end]
                out = self._head_matmul(inputs, update.weight, None)
                self._adapt(out, inputs, update)
                y[segment.start : segment.end, : len(update.weight)] = out
        return y

    def embed(self, tokens: Tensor, weights: Weights, segments: list[Segment]) -> Tensor:
        y = weights.embedding[base_token_ids(tokens, len(weights.embedding), segments)]
        module = weights.spec.embedding
        for segment in segments:
            if update := segment.adapter and segment.adapter.update(module):
                ids, out = tokens[segment.start : segment.end], y[segment.start : segment.end]
                if update.rows is not None and update.token_ids is not None:
                    places = torch.searchsorted(update.token_ids, ids).clamp_(
                        max=len(update.rows) - 1
                    )
                    is_changed = update.token_ids[places] == ids
                    torch.where(is_changed[:, None], update.rows[places], out, out=out)
                self._expand(out, None if update.a is None else update.a.T[ids], update)
        if weights.embed_scale != 1:
            y *= weights.embed_scale
        return y

    def _adapt(self, y: Tensor, x: Tensor, update: Update) -> None:
        self._expand(y, None if update.a is None else self._project(x, update.a), update)

    def _expand(self, y: Tensor, shrunk: Tensor | None, update: Update) -> None:
        if update.gain is not None:
            y *= update.gain
        if shrunk is not None and update.b is not None:
            self._add_matmul(y, shrunk, update.b)
        if update.bias is not None:
            y += update.bias

    def _base_logits(self, x: Tensor, head: Linear) -> Tensor:
        if x.is_cuda and isinstance(head.weight, DenseWeight):
            return self._head_matmul(x, head.weight.matrix, head.bias)
        y = self._by_blocks(head.weight.matmul, x).float()
        return y if head.bias is None else y.add_(head.bias)

    def _head_matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self._project(x, weight, out_fp32=True)
        return y if bias is None else y.add_(bias)

    def _project(self, x: Tensor, weight: Tensor, out_fp32: bool = False) -> Tensor:
        """Return `x @ weight.T`."""
        multiply = matmul_fp32 if out_fp32 else F.linear
        return self._by_blocks(lambda rows: multiply(rows, weight), x)

    def _add_matmul(self, y: Tensor, shrunk: Tensor, b: Tensor) -> None:
        if self._block is None and y.dtype == b.dtype:
            y.addmm_(shrunk, b)
        else:
            y += self._by_blocks(lambda rows: rows @ b, shrunk)

    def _by_blocks(self, multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return by_blocks(multiply, x, self._block)
