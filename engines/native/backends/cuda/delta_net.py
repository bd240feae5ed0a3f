"""Launches the kernels of Gated DeltaNet for one layer."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.buckets import CudaBatch
from engines.native.backends.cuda.kernels import convolution
from engines.native.backends.cuda.kernels import delta_net as kernels
from engines.native.execution.state_cache import BLOCK_TOKENS, StateCache
from engines.native.weights.delta_net import DeltaNet

_COLUMNS = 256
_VALUES = 64
_WARPS = 4
_STAGES = 3
_SEQUENCES = 8
"""`recur` has programs for at most this many sequences, which already fill the device."""
_NORMED_HEADS = 8


def gated_delta(projected: Tensor, layer: DeltaNet, cache: StateCache, batch: CudaBatch) -> Tensor:
    """The tiles are the same in every bucket, which keeps the order of sums."""
    assert cache.block_tokens == BLOCK_TOKENS
    spec, projected = layer.spec, projected.contiguous()
    out = _recur(_convolve(projected, layer, cache, batch), len(projected), layer, cache, batch)
    kernels.gated_norm[len(out), cdiv(spec.value_heads, _NORMED_HEADS)](
        out, projected[:, sum(spec.widths) :], layer.norm, batch.count_of("positions"), layer.eps,
        projected.shape[1], spec.value_heads, spec.value_dim, _NORMED_HEADS,
        next_power_of_2(spec.value_dim), **batch.tuning.launch,
    )  # fmt: skip
    return out


def _convolve(projected: Tensor, layer: DeltaNet, cache: StateCache, batch: CudaBatch) -> Tensor:
    spec, sequences = layer.spec, batch.tables["states"]
    kept = cache.histories[layer.state_layer], cache.pending[layer.state_layer]
    mixed = projected.new_empty(batch.room_of("blocks"), BLOCK_TOKENS, spec.mixed_width)
    sizes = sum(spec.widths), spec.mixed_width, projected.shape[1], spec.taps
    tile, parts = (next_power_of_2(spec.taps), _COLUMNS), cdiv(spec.mixed_width, _COLUMNS)
    convolution.convolve[parts, len(mixed)](
        mixed, projected, layer.convolution, *kept, sequences,
        batch.tables["blocks"], batch.count_of("blocks"), *sizes, *tile, **batch.tuning.launch,
    )  # fmt: skip
    convolution.keep_last_tokens[parts, batch.room_of("states")](
        *kept, mixed, projected, sequences, batch.count_of("states"), *sizes, *tile,
        **batch.tuning.launch,
    )  # fmt: skip
    return mixed


def _recur(
    mixed: Tensor, rows: int, layer: DeltaNet, cache: StateCache, batch: CudaBatch
) -> Tensor:
    spec, launch = layer.spec, batch.tuning.launch
    sizes = spec.key_heads, spec.value_heads, spec.key_dim
    keys = max(next_power_of_2(spec.key_dim), 16)
    matrices = mixed.new_empty(len(mixed), spec.value_heads, 2, BLOCK_TOKENS, BLOCK_TOKENS)
    factors = mixed.new_empty(len(mixed), spec.value_heads, 4, BLOCK_TOKENS, dtype=torch.float32)
    float32 = mixed.dtype == torch.float32  # That gets no tensor cores, and so has small tiles.
    kernels.solve[spec.value_heads, len(mixed)](
        matrices, factors, mixed, layer.decay, layer.dt_bias,
        batch.tables["blocks"], batch.count_of("blocks"), spec.key_dim**-0.5,
        *sizes, spec.mixed_width, keys, num_warps=4 if float32 else 1, **launch,
    )  # fmt: skip
    out, values = mixed.new_empty(rows, spec.widths[-1]), 16 if float32 else _VALUES
    sequences = min(batch.room_of("states"), _SEQUENCES)
    kernels.recur[cdiv(spec.value_dim, values), spec.value_heads, sequences](
        out, cache.states[layer.state_layer], mixed, matrices, factors,
        batch.tables["states"], batch.count_of("states"), *sizes, spec.value_dim, spec.mixed_width,
        keys, values, STAGES=1 if float32 else _STAGES, num_warps=_WARPS, **launch,
    )  # fmt: skip
    return out
