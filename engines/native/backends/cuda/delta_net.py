"""Launches the kernels of Gated DeltaNet for one layer."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.buckets import CudaBatch
from engines.native.backends.cuda.kernels import delta_net as kernels
from engines.native.execution.state_cache import StateCache
from engines.native.weights.delta_net import DeltaNet

_OWN_ROWS = 2
_WARPS = 4
_SEQUENCES = 64
"""`recur` has programs for at most this many sequences, since even an idle one takes time."""
_NORMED_HEADS = 8


def gated_delta(projected: Tensor, layer: DeltaNet, cache: StateCache, batch: CudaBatch) -> Tensor:
    spec, rows, launch = layer.spec, len(projected), batch.tuning.launch
    projected, sequences = projected.contiguous(), batch.tables["states"]
    sizes = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim
    channels, values = sum(spec.widths), spec.widths[-1]

    mixed = projected.new_empty(rows, channels, dtype=torch.float32)
    gates = mixed.new_empty(rows, spec.value_heads, 2)
    kernels.convolve[2 * spec.key_heads + spec.value_heads, batch.room_of("convolutions")](
        mixed, gates, projected, layer.convolution, layer.decay, layer.dt_bias,
        cache.histories[layer.state_layer], sequences,
        batch.tables["convolutions"], batch.count_of("convolutions"), *sizes, spec.taps,
        ROWS=next_power_of_2(spec.taps), BLOCK=next_power_of_2(max(spec.key_dim, spec.value_dim)),
        num_warps=2, **launch,
    )  # fmt: skip

    out, lines = projected.new_empty(rows, values), _WARPS * 4
    blocks = cdiv(spec.value_dim, _OWN_ROWS * lines)
    kernels.recur[blocks, spec.value_heads, min(batch.room_of("states"), _SEQUENCES)](
        out, mixed, gates, cache.states[layer.state_layer], sequences, batch.count_of("states"),
        spec.key_dim**-0.5, *sizes, lines, _OWN_ROWS, num_warps=_WARPS, **launch,
    )  # fmt: skip

    kernels.gated_norm[rows, cdiv(spec.value_heads, _NORMED_HEADS)](
        out, projected[:, channels:], layer.norm, batch.count_of("slots"), layer.eps,
        projected.shape[1], spec.value_heads, spec.value_dim, _NORMED_HEADS,
        next_power_of_2(spec.value_dim), **launch,
    )  # fmt: skip
    return out
