"""The CPU's parts: the plain ops, run eagerly."""

from typing import Any

import torch
from torch import Tensor

from engines.native.config import ModelConfig
from engines.native.model import decode
from engines.native.ops import plain_sampling
from engines.native.ops.interface import Context, Span
from engines.native.ops.plain import PlainOps
from engines.native.runner import Backend
from engines.native.weights import Weights


def build_backend(
    model: ModelConfig, weights: Weights, context: Context, deterministic: bool
) -> Backend:
    ops = PlainOps(model, context, deterministic)
    onednn: Any = torch.backends.mkldnn

    def run(embedded: Tensor, spans: list[Span]) -> Tensor:
        # For a decoding row's tiny products, setting oneDNN up takes longer than torch's own loops.
        # The base weights are in its layout, and go through it regardless.
        before = onednn.enabled
        onednn.enabled = deterministic or len(embedded) > len(spans)
        try:
            return decode(weights, ops, embedded, ops.prepare(spans))
        finally:
            onednn.enabled = before

    return Backend(run, plain_sampling.sample, ops.products)
