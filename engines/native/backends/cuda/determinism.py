"""Decides whether a row gets the same bits in every batch, and checks at start that it does."""

import math
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from engines.native.backends.backend import TURNED_OFF
from engines.native.backends.cuda.compiling import distinct_buckets
from engines.native.backends.cuda.gemms.four_bit import FourBitWeight
from engines.native.backends.cuda.ops import CudaOps
from engines.native.backends.op_calls import OpCall
from engines.native.backends.selfcheck import TRIAL_PAGES, fill_at_random
from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVCache
from engines.native.lora.packing import PlacedAdapter
from engines.native.scheduling.state_slots import NO_SLOT, StateSlots
from engines.native.weights.layers import Weights
from engines.native.weights.merged import parts_of
from engines.protocol import EngineConfig


def declined_because(config: EngineConfig, weights: Weights) -> str | None:
    """Say why the engine does not try to be deterministic, or return None if it does."""
    if config.deterministic is False:
        return TURNED_OFF
    if config.deterministic:
        return None
    if weights.embedding.dtype == torch.float32:
        return "float32 would be slower; --deterministic asks for it"
    matrices = (matrix for linear in weights.linears for matrix in parts_of(linear.weight))
    if any(isinstance(one, FourBitWeight) for one in matrices):
        return "4-bit weights would be slower; --deterministic asks for it"
    return None


def forbid_split_k() -> None:
    """cuBLAS splits long sums by the batch's size, which changes how they round."""
    preferred: Any = torch.backends.cuda.preferred_blas_library()
    if preferred.name != "Cublaslt":
        torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def broken_because(
    calls: list[OpCall], ops: CudaOps, kv_cache: KVCache, adapter: PlacedAdapter
) -> str | None:
    """Run the same rows through each set of kernels. Name an op whose bits then differ."""
    end = min(min(kv_cache.pages, TRIAL_PAGES) * kv_cache.page_size, kv_cache.max_length)
    pages = kv_cache.in_every_group(range(math.ceil(end / kv_cache.page_size)))
    sizes = sorted({batch.rows for batch in distinct_buckets(ops) if batch.rows <= end})[::-1]

    def chunk(rows: int, own: PlacedAdapter | None) -> Span:
        return Span(end - rows, rows, pages, own)

    adapted = [[chunk(rows, adapter)] for rows in sizes]
    base = [[chunk(rows, None)] for rows in sizes]
    if ops.buckets.max_sequences > 1:
        # A row without an adapter runs the LoRA kernels too, if it is beside one that has one.
        base += [[Span(0, 1, pages, adapter), chunk(rows - 1, None)] for rows in sizes if rows > 1]
    for call in calls:
        generator = torch.Generator(kv_cache.layers[0].device).manual_seed(0)
        noisy = OpCall(call.op, tuple(call.with_noise(sizes[0], generator)))
        if attention := call.attention:
            fill_at_random(kv_cache, attention.kv_layer, generator)
        for largest, *others in (adapted, base):
            expected = _last_chunk(noisy, ops, largest)
            for spans in others:
                found = _last_chunk(noisy, ops, spans)
                if not found.equal(expected[-len(found) :]):
                    rows = sum(span.count for span in spans)
                    return f"on this card {call.op} rounds a row differently in a batch of {rows}"
    return None


def _last_chunk(call: OpCall, ops: CudaOps, spans: list[Span]) -> Tensor:
    """Run the call on the last rows of its activations. Return all that the last span becomes."""
    rows = sum(span.count for span in spans)
    if call.delta_net:
        spans = _with_state(call, ops, spans)
    arguments = call.with_activations(lambda activations: activations[-rows:].clone())
    results = [*arguments, getattr(ops, call.op)(*arguments, ops.prepare(spans))]
    tensors = [one[-spans[-1].count :].flatten(1) for one in results if isinstance(one, Tensor)]
    return torch.cat(tensors, dim=1)


def _with_state(call: OpCall, ops: CudaOps, spans: list[Span]) -> list[Span]:
    """Give the spans their slots. The last one's has the state after all the earlier rows."""
    *others, last = spans
    earlier = call.with_activations(lambda activations: activations[: -last.count])
    projected, source = earlier[0], NO_SLOT
    assert isinstance(projected, Tensor)
    if len(projected):
        before = Span(0, len(projected), last.page_table, None, state=StateSlots(NO_SLOT, 0))
        getattr(ops, call.op)(*earlier, ops.prepare([before]))
        source = 0
    others = [replace(span, state=StateSlots(NO_SLOT, 1)) for span in others]
    return [*others, replace(last, start=len(projected), state=StateSlots(source, 0))]
