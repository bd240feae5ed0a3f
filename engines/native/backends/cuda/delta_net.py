"""Launches the kernels of Gated DeltaNet for one layer."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.buckets import CudaBatch
from engines.native.backends.cuda.kernels import delta_net as kernels
from engines.native.execution.state_cache import StateCache
from engines.native.weights.delta_net import DeltaNet

_CHANNELS = 256
_VALUES = 32
_ROWS_OF_A_PROGRAM = 256
"""In a large bucket, one sequence's convolution is shared out in parts of about this many rows."""


def gated_delta(
    qkv: Tensor, a: Tensor, b: Tensor, layer: DeltaNet, cache: StateCache, batch: CudaBatch
) -> Tensor:
    spec, (rows, channels) = layer.spec, qkv.shape
    table, sequences = (batch.tables["states"], batch.count_of("states")), batch.room_of("states")
    mixed = torch.empty_like(qkv, memory_format=torch.contiguous_format)
    kernels.convolve[cdiv(channels, _CHANNELS), sequences, cdiv(rows, _ROWS_OF_A_PROGRAM)](
        mixed, qkv.contiguous(), layer.convolution, cache.histories[layer.state_layer], *table,
        CHANNELS=channels, TAPS=spec.taps, ROWS=next_power_of_2(spec.taps), BLOCK=_CHANNELS,
    )  # fmt: skip
    out = qkv.new_empty(rows, spec.value_heads * spec.value_dim)
    kernels.recur[cdiv(spec.value_dim, _VALUES), spec.value_heads, sequences](
        out, mixed, a.contiguous(), b.contiguous(), layer.decay, layer.dt_bias,
        cache.states[layer.state_layer], *table, spec.key_dim**-0.5,
        KEY_HEADS=spec.key_heads, VALUE_HEADS=spec.value_heads, KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim, KEYS=next_power_of_2(spec.key_dim), VALUES=_VALUES,
    )  # fmt: skip
    return out
