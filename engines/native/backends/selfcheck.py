"""Checks at start-up that each kernel agrees with its PyTorch op on this device."""

from collections.abc import Iterable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from engines.native.backends.interface import LlamaOps
from engines.native.backends.op_calls import OpCall
from engines.native.backends.reference.linear import ReferenceLinear
from engines.native.backends.reference.ops import ReferenceOps
from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVCache
from engines.native.execution.state_cache import BLOCK_TOKENS, TRIAL_SLOTS
from engines.native.lora.packing import PackedAdapter, PlacedAdapter, pack
from engines.native.lora.trial import trial_adapter
from engines.native.sampling import sampler
from engines.native.sampling.sampler import Sampler, SamplingBatch
from engines.native.scheduling.state_slots import StateSlots
from engines.native.weights.fp8 import FP8, ScaledFp8
from engines.native.weights.layers import Linear, Weights
from engines.native.weights.merged import parts_of
from engines.protocol import StartupError

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, FP8: 5e-2}
"""FP8's holds wherever a value is rounded to that, since a near tie can go either way."""
_NARROW = 8
"""A row with fewer values may be near zero by chance, so it is measured against the largest row."""
_STORING_OPS = "qkv_rope_store", "gated_qkv_rope_store", "store_kv"
TRIAL_PAGES = 64
"""The check uses, and overwrites, at most this many pages at the start of the KV cache."""
_TRIAL_STATES = StateSlots(0, 1), StateSlots(3, 3), StateSlots(0, 4)
"""These are for the prefill chunk and the two decode rows."""


def trial_adapters(calls: list[OpCall], weights: Weights) -> list[PackedAdapter]:
    """Make two random adapters for these calls: a plain one, and one with every option."""
    source = weights.spec, [module for call in calls for module in call.modules], weights.weight
    plain = trial_adapter(*source, rank=5, strength=0.5)
    full = trial_adapter(*source, rank=20, strength=0.3, norms=True, dora_and_bias=True)
    return [pack(plain, weights), pack(full, weights)]


def trial_spans(
    rows: int, adapters: list[PlacedAdapter], kv_cache: KVCache, max_sequences: int
) -> list[Span]:
    """Make a prefill chunk and a decode row for each adapter, with `rows` in all if they fit."""
    page_size, spans = kv_cache.page_size, list[Span]()
    free = list(range(min(kv_cache.pages, TRIAL_PAGES)))
    decodes = [(adapter, 2 * page_size + 3, 1) for adapter in adapters]
    decodes = decodes[: min(rows, max_sequences) - 1]
    prefill = adapters[0] if adapters else None, 7, rows - len(decodes)
    for adapter, start, count in [prefill, *decodes]:
        end = min(start + count, len(free) * page_size, kv_cache.max_length)
        if end > 0:
            pages = kv_cache.in_every_group(free.pop() for _ in range(-(-end // page_size)))
            first = max(end - count, 0)
            state = _TRIAL_STATES[len(spans)] if kv_cache.recurrent else None
            if state and first < BLOCK_TOKENS <= end and not spans:
                state = replace(state, snapshot=2, snapshot_rows=BLOCK_TOKENS - first)
            spans.append(Span(first, end - first, pages, adapter, state=state))
    return spans


def check_kernels(
    calls: list[OpCall], ops: LlamaOps[Any], kv_cache: KVCache, spans: list[Span]
) -> None:
    """Run each call on random activations, through `ops` and through the reference ops."""
    reference, rows = ReferenceOps(kv_cache), sum(span.count for span in spans)
    reference_batch, batch = reference.prepare(spans), ops.prepare(spans)
    for call in calls:
        expected = _results(call, reference, reference_batch, kv_cache, rows)
        stores_fp8 = kv_cache.dtype == FP8 and call.op in _STORING_OPS
        tolerance = _tolerance(expected[0], call.linear, stores_fp8)
        for wanted, found in zip(expected, _results(call, ops, batch, kv_cache, rows), strict=True):
            _compare(call.op, found, wanted, tolerance, rows)


def check_head(linear_ops: ReferenceLinear, weights: Weights, sizes: Iterable[int]) -> None:
    like, head = weights.embedding, weights.head
    generator = torch.Generator(like.device).manual_seed(0)
    for rows in sizes:
        hidden = like.new_empty(rows, head.inputs).normal_(generator=generator)
        wanted = ReferenceLinear().logits(hidden, head, [])
        _compare("head", linear_ops.logits(hidden, head, []), wanted, _TOLERANCES[like.dtype], rows)


def check_sampler(sample: Sampler, vocab: int, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    settings = torch.tensor(
        [[0, 0, 1, 0], [1, 0, 1, 0], [2, 5, 1, 0], [1, 0, 0.5, 0], [1, 0, 1, 0.2]]
    )
    logits = (2 * torch.randn(20, vocab, generator=generator)).to(device)
    keys = torch.randint(-(2**62), 2**62, (20,), generator=generator)
    batch = SamplingBatch(keys.to(device), settings.repeat(4, 1).to(device), filtered=True)
    wrong = int((sample(logits, batch) != sampler.sample(logits, batch)).sum())
    if wrong > 1:  # Rounding can decide a near tie either way.
        raise _disagreement("sampling", f"{wrong} of 20 tokens differ")


def fill_at_random(kv_cache: KVCache, kv_layer: int, generator: torch.Generator) -> Tensor:
    """Put random keys and values in a layer's trial pages, and return a view of those."""
    parts = kv_cache.layout.parts[kv_cache.layout.group_of(kv_layer)]
    cache = kv_cache.layers[kv_layer][:, :, : TRIAL_PAGES * parts * kv_cache.page_size]
    for half, scale in zip(cache, kv_cache.scales(kv_layer), strict=True):
        noise = torch.randn(half.shape, generator=generator, device=half.device)
        half.copy_(kv_cache.as_stored(noise, scale))
    return cache


def _results(call: OpCall, ops: object, batch: Any, kv_cache: KVCache, rows: int) -> list[Tensor]:
    """Return all that a call computes: its result, its activations afterwards, and what it stores.

    The random inputs are the same on every call.
    """
    generator = torch.Generator(kv_cache.layers[0].device).manual_seed(0)
    arguments = call.with_noise(rows, generator)
    results = [argument for argument in arguments if isinstance(argument, Tensor)]
    if attention := call.attention:
        cache = fill_at_random(kv_cache, attention.kv_layer, generator)
        history = cache.to(torch.float32, copy=True)
    if (layer := call.delta_net) and (recurrent := kv_cache.recurrent):
        for slots in recurrent.of_layer(layer.state_layer):
            results.append(slots[:TRIAL_SLOTS].normal_(generator=generator))
    if (result := getattr(ops, call.op)(*arguments, batch)) is not None:
        results.append(result)
    if attention:
        results.append(cache.float() - history)
    return [result.clone() for result in results]


def _tolerance(like: Tensor, linear: Linear | None, stores_fp8: bool) -> float:
    matrices = parts_of(linear.weight) if linear else ()
    if stores_fp8 or any(isinstance(one, ScaledFp8) and one.rounds(like) for one in matrices):
        return _TOLERANCES[FP8]
    return _TOLERANCES[like.dtype]


def _compare(kernel: str, found: Tensor, wanted: Tensor, tolerance: float, rows: int) -> None:
    """Rows are compared one by one, so that a wrong adapter cannot hide among right rows."""
    wanted = wanted.float().flatten(1)
    sizes = wanted.norm(dim=1)
    if wanted.shape[1] < _NARROW:
        sizes = sizes.clamp(min=sizes.max())
    errors = (found.flatten(1) - wanted).norm(dim=1) / sizes.clamp(min=1e-30)
    if not (error := float(errors.max())) <= tolerance:
        raise _disagreement(kernel, f"a relative error of {error:.2g} on {rows} rows")


def _disagreement(kernel: str, detail: str) -> StartupError:
    return StartupError(
        f"The {kernel} kernel disagrees with PyTorch on this device ({detail}), so answers would "
        "be wrong. Try the versions in constraints.txt, or another --device or --dtype."
    )
