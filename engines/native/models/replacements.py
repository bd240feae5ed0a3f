"""The modules that the transformers decoder puts into a model in place of the family's own.

Each keeps a `weight`, because families' code reads its dtype and device.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engines.native.backends.interface import Ops
from engines.native.execution.batch import Inputs
from engines.native.models.decoder import Head
from engines.native.weights.dense import DenseWeight
from engines.native.weights.layers import Linear, Norm


class ForwardContext:
    """What the modules need to know about the pass that is running. The decoder sets it."""

    inputs: Inputs
    ops: Ops[Any]
    batch: Any
    head: Head


class AdaptedLinear(nn.Module):
    """The base GEMM plus each row's adapter."""

    def __init__(self, linear: Linear, like: Tensor, context: ForwardContext) -> None:
        super().__init__()
        # The real weight may not be a tensor. This one is empty, so that computing with it fails.
        self.weight, self.bias = like.new_empty(0), linear.bias
        self.linear, self.context = linear, context

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        y = self.context.ops.linear(rows, self.linear, self.context.batch)
        return y.view(*x.shape[:-1], -1)


class AdaptedHead(AdaptedLinear):
    """The head, which runs outside the CUDA graph and only on the rows that need logits."""

    def forward(self, x: Tensor) -> Tensor:
        return self.context.head(x[0])[None]


class AdaptedNorm(nn.Module):
    """A norm whose weight and bias are each row's adapter's own, if that has trained them."""

    def __init__(self, norm: Norm, token_axis: int, context: ForwardContext) -> None:
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias
        self.norm, self.token_axis, self.context = norm, token_axis, context

    def forward(self, x: Tensor) -> Tensor:
        rows = x.movedim(self.token_axis, 0)
        y = self.context.ops.norm(rows, self.norm, self.context.batch)
        return y.movedim(0, self.token_axis)


class AdaptedProjection:
    """A router's call of `F.linear`, plus each row's adapter."""

    def __init__(self, linear: Linear, context: ForwardContext) -> None:
        self.linear, self.context = linear, context
        matrix = linear.weight.dequantize()
        self.dtype = matrix.dtype
        self.deltas_alone = replace(linear, weight=DenseWeight(torch.zeros_like(matrix)), bias=None)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ops, batch = self.context.ops, self.context.batch
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype).contiguous()
        if x.dtype == self.dtype and (bias is None) == (self.linear.bias is None):
            return ops.linear(rows, self.linear, batch).view(*x.shape[:-1], -1)
        # Some families route in float32, which the ops do not have beside a narrower dtype.
        deltas = ops.linear(rows, self.deltas_alone, batch)
        return F.linear(x, weight, bias) + deltas.view(*x.shape[:-1], -1)


class AdaptedEmbedding(nn.Module):
    """Hands over the embeddings that the runner has looked up, with each row's adapter."""

    def __init__(self, weight: Tensor, context: ForwardContext) -> None:
        super().__init__()
        self.weight, self.context = weight, context

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.context.inputs.embedded.view(*input_ids.shape, -1)


class RopeTable(nn.Module):
    """Looks up what a rotary module returns, for those that depend on the longest row.

    In a packed batch that row may be another request's, and finding it waits for the device.
    """

    def __init__(
        self, rotary: nn.Module, max_length: int, boundary: int | None, context: ForwardContext
    ) -> None:
        super().__init__()
        self.rotary, self.context = rotary, context
        # The table has the positions of a short sequence, and after them those of a long one.
        self.lengths = [max_length]
        if boundary is not None and boundary < max_length:
            self.lengths = [boundary, max_length]
        self.tables: dict[Hashable, list[Tensor]] = {}

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        key = (*args, *kwargs.items())
        if key not in self.tables:
            parts = [
                self.rotary(x, torch.arange(length, device=x.device)[None], *args, **kwargs)
                for length in self.lengths
            ]
            self.tables[key] = [torch.cat(same, dim=1)[0] for same in zip(*parts, strict=True)]
        rows = position_ids + self.lengths[0] * self.context.inputs.long_rope
        return tuple(table[rows] for table in self.tables[key])
