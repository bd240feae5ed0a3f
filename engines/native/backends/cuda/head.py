"""The embedding and the head on a GPU. They run outside the graphs, on any number of rows."""

from dataclasses import replace

import torch
from torch import Tensor

from engines.native.backends.cuda.gemms.tiled import tiled_gemm
from engines.native.backends.cuda.tuning import Tuning
from engines.native.backends.reference.linear import ReferenceLinear
from engines.native.weights.dense import DenseWeight
from engines.native.weights.layers import Linear

TILE_ROWS = (16, 32, 64, 128)
"""Batches of these sizes compile all the kernels that the head can need."""
_ADAPTER_ROWS = 64
"""In deterministic mode, cuBLAS multiplies by a head's adapter this many rows at a time."""


class CudaLinear(ReferenceLinear):
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = replace(tuning, use_pdl=False)
        super().__init__(_ADAPTER_ROWS if self._tuning.deterministic else None)

    def _base_logits(self, x: Tensor, head: Linear) -> Tensor:
        if not self._tuning.deterministic:
            return super()._base_logits(x, head)
        assert isinstance(head.weight, DenseWeight)  # A quantised head is expanded at load.
        logits = x.new_empty(len(x), head.weight.outputs, dtype=torch.float32)
        return tiled_gemm(logits, x.contiguous(), head.weight.matrix, head.bias, self._tuning)
