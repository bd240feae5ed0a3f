"""Checks at start-up that each kernel agrees with its PyTorch op on this device."""

from array import array
from typing import Any

import torch
from torch import Tensor

from engines.native.backends.interface import LlamaOps
from engines.native.backends.op_calls import OpCall
from engines.native.backends.reference.ops import ReferenceOps
from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVCache
from engines.native.lora.packing import PackedAdapter, PlacedAdapter, pack
from engines.native.lora.trial import trial_adapter
from engines.native.sampling import sampler
from engines.native.sampling.sampler import Sampler, SamplingBatch
from engines.native.weights.layers import Weights
from engines.protocol import StartupError

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TRIAL_PAGES = 64
"""The check uses, and overwrites, at most this many pages at the start of the KV cache."""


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
    page_size, spans = kv_cache.page_size, []
    free = list(range(min(kv_cache.pages, _TRIAL_PAGES)))
    decodes = [(adapter, 2 * page_size + 3, 1) for adapter in adapters]
    decodes = decodes[: min(rows, max_sequences) - 1]
    prefill = adapters[0] if adapters else None, 7, rows - len(decodes)
    for adapter, start, count in [prefill, *decodes]:
        end = min(start + count, len(free) * page_size, kv_cache.max_length)
        if end > 0:
            pages = array("i", [free.pop() for _ in range(-(-end // page_size))])
            spans.append(Span(max(end - count, 0), min(count, end), pages, adapter))
    return spans


def check_kernels(
    calls: list[OpCall], ops: LlamaOps[Any], kv_cache: KVCache, spans: list[Span]
) -> None:
    """Run each call on random activations, through `ops` and through the reference ops."""
    reference, rows = ReferenceOps(kv_cache), sum(span.count for span in spans)
    reference_batch, batch = reference.prepare(spans), ops.prepare(spans)
    for call in calls:
        expected = _results(call, reference, reference_batch, kv_cache, rows)
        for wanted, found in zip(expected, _results(call, ops, batch, kv_cache, rows), strict=True):
            # Rows are compared one by one, so that a wrong adapter cannot hide among right rows.
            wanted = wanted.float().flatten(1)
            errors = (found.flatten(1) - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
            if not (error := float(errors.max())) <= _TOLERANCES[found.dtype]:
                raise _disagreement(call.op, f"a relative error of {error:.2g} on {rows} rows")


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


def check_bits(weights: Weights, sizes: list[int]) -> None:
    """For --deterministic, check that cuBLAS gives a row the same bits in any bucket and place."""
    for linear in {linear.kind: linear for linear in weights.linears}.values():
        x = weights.embedding.new_empty(max(sizes), linear.inputs).normal_()
        expected = linear.weight.matmul(x, linear.bias)
        for rows in sizes:
            found = linear.weight.matmul(x[-rows:].clone(), linear.bias)
            if not torch.equal(found, expected[-rows:]):
                raise StartupError(
                    f"--deterministic cannot be honoured: on this card cuBLAS rounds a batch of "
                    f"{rows} rows differently from one of {len(x)}. Try --dtype bfloat16."
                )


def _results(call: OpCall, ops: object, batch: Any, kv_cache: KVCache, rows: int) -> list[Tensor]:
    """Return all that a call computes: its result, its activations afterwards, and what it stores.

    The random inputs are the same on every call.
    """
    generator = torch.Generator(kv_cache.layers[0].device).manual_seed(0)

    def normal(like: Tensor) -> Tensor:
        return like.new_empty(rows, *like.shape[1:]).normal_(generator=generator)

    arguments = call.with_activations(normal)
    results = [argument for argument in arguments if isinstance(argument, Tensor)]
    if attention := call.attention:
        cache = kv_cache.layers[attention.kv_layer][:, :, : _TRIAL_PAGES * kv_cache.page_size]
        history = cache.normal_(generator=generator).clone()
    if (result := getattr(ops, call.op)(*arguments, batch)) is not None:
        results.append(result)
    if attention:
        results.append(cache - history)
    return results


def _disagreement(kernel: str, detail: str) -> StartupError:
    return StartupError(
        f"The {kernel} kernel disagrees with PyTorch on this device ({detail}), so answers would "
        "be wrong. Try the versions in constraints.txt, or another --device or --dtype."
    )
