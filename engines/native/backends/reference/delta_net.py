"""Gated DeltaNet in plain PyTorch, one sequence and one token at a time."""

import torch
from torch import Tensor

from engines.native.backends.reference.invariant import glu, sigmoid_gated
from engines.native.execution.batch import Span
from engines.native.execution.state_cache import StateCache
from engines.native.scheduling.state_slots import NO_SLOT, StateSlots
from engines.native.weights.delta_net import NORM_EPS, DeltaNet


def gated_delta(projected: Tensor, layer: DeltaNet, cache: StateCache, spans: list[Span]) -> Tensor:
    qkv, z, b, a = projected.split(layer.spec.projection_widths, dim=1)
    histories, pending, states = cache.of_layer(layer.state_layer)
    results, row = [], 0
    for span in spans:
        slots = span.state
        assert slots
        rows, row = slice(row, row + span.count), row + span.count
        new = torch.cat([_convolve(qkv[rows], layer, histories, slots), b[rows], a[rows]], dim=1)
        earlier = span.start % cache.block_tokens
        mixed = torch.cat([pending[slots.source, :earlier], new])
        finished = len(mixed) - len(mixed) % cache.block_tokens
        pending[slots.target, : len(mixed) - finished] = mixed[finished:]
        saved = [(finished, slots.target), (earlier + slots.snapshot_rows, slots.snapshot)]
        results += _recur(mixed, layer, states, slots, saved)[earlier:]
    heads = torch.stack(results).squeeze(3)
    normed = torch.rms_norm(heads, layer.norm.shape, layer.norm.float(), layer.eps)
    return glu(z, normed.flatten(1), "silu")


def _initial(cache: Tensor, slots: StateSlots) -> Tensor:
    return torch.zeros_like(cache[0]) if slots.source == NO_SLOT else cache[slots.source].clone()


def _convolve(x: Tensor, layer: DeltaNet, histories: Tensor, slots: StateSlots) -> Tensor:
    inputs, kept = torch.cat([_initial(histories, slots), x]), layer.spec.taps - 1
    histories[slots.target] = inputs[len(x) :]
    if slots.snapshot != NO_SLOT:
        histories[slots.snapshot] = inputs[slots.snapshot_rows :][:kept]
    total = torch.zeros_like(x, dtype=torch.float32)
    for tap, weights in enumerate(layer.convolution):
        total += inputs[tap : tap + len(x)].float() * weights
    return sigmoid_gated(total, total).to(x.dtype)


def _recur(
    mixed: Tensor, layer: DeltaNet, states: Tensor, slots: StateSlots, saved: list[tuple[int, int]]
) -> list[Tensor]:
    """Return [value heads, value_dim, 1] for each row. `saved` has pairs of (rows done, slot)."""
    spec, state, results = layer.spec, _initial(states, slots), list[Tensor]()

    def unit_heads(x: Tensor) -> Tensor:
        x = x.reshape(len(x), spec.key_heads, spec.key_dim, 1)
        x = x * torch.rsqrt(x.square().sum(dim=2, keepdim=True) + NORM_EPS)
        return x.repeat_interleave(spec.value_heads // spec.key_heads, dim=1)

    def save() -> None:
        for rows, slot in saved:
            if rows == len(results) and slot != NO_SLOT:
                states[slot] = state

    widths = [*spec.widths, spec.value_heads, spec.value_heads]
    queries, keys, values, b, a = mixed.float().split(widths, dim=1)
    queries, keys = unit_heads(queries) * spec.key_dim**-0.5, unit_heads(keys)
    values = values.reshape(len(values), spec.value_heads, spec.value_dim, 1)
    steps = a + layer.dt_bias
    # PyTorch's own softplus rounds differently in the tail of a vector.
    softplus = steps.clamp(min=0) + torch.log(1 + torch.exp(-steps.abs()))
    decays, rates = torch.exp(layer.decay * softplus), sigmoid_gated(1.0, b)
    save()
    for row, key in enumerate(keys):
        state *= decays[row, :, None, None]
        state.addcmul_(rates[row, :, None, None] * (values[row] - state @ key), key.mT)
        results.append(state @ queries[row])
        save()
    return results
