"""Builds the GPU's back end: it compiles the kernels, checks them and captures the graphs."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from triton.runtime import driver

from engines.native.backends import selfcheck
from engines.native.backends.backend import Backend
from engines.native.backends.cuda.buckets import Buckets, bucket_sizes
from engines.native.backends.cuda.graphs import CaptureError, GraphedDecoder
from engines.native.backends.cuda.ops import CudaOps
from engines.native.backends.cuda.sampler import CudaSampler
from engines.native.backends.cuda.tuning import tune
from engines.native.backends.op_calls import OpCall, list_op_calls
from engines.native.backends.reference.linear import ReferenceLinear
from engines.native.execution.kv_cache import KVCache
from engines.native.lora.arena import Arena
from engines.native.lora.store import CudaStore, SizeLimit
from engines.native.memory import Budgets
from engines.native.models.decoder import Decoder
from engines.native.sampling.sampler import SamplingBatch
from engines.protocol import EngineConfig

_DETERMINISTIC_ROWS = 64
"""Without split-K, cuBLAS is slow on fewer rows, so a smaller batch is padded to this."""


def build_backend(
    config: EngineConfig,
    budgets: Budgets,
    decoder: Decoder,
    kv_cache: KVCache,
    trial_bytes: int,
    progress: Callable[[str], None],
    wake: Callable[[], None],
) -> tuple[Backend, CudaStore]:
    """The arena gets at least `trial_bytes`, for an adapter that the caller checks with."""
    weights = decoder.weights
    sizes = bucket_sizes(budgets.max_tokens, _DETERMINISTIC_ROWS if config.deterministic else 1)
    if config.deterministic:
        forbid_split_k()
        selfcheck.check_bits(weights, sizes)

    progress("Compiling the kernels and checking them against PyTorch")
    calls = list_op_calls(decoder)
    trials = selfcheck.trial_adapters(calls, weights)
    arena = Arena(
        weights, max(budgets.adapter_bytes, trial_bytes, sum(trial.nbytes for trial in trials))
    )
    tuning = partial(
        tune,
        kv_heads=min(attention.spec.kv_heads for attention in kv_cache.attentions),
        deterministic=bool(config.deterministic),
        hopper=torch.cuda.get_device_capability() >= (9, 0),
        float32=weights.embedding.dtype == torch.float32,
    )
    buckets = Buckets(weights, kv_cache, sizes, budgets.max_sequences, tuning)
    ops, sampler = CudaOps(weights, kv_cache, arena.memory, buckets), CudaSampler()
    compile_kernels(calls, ops, sampler, weights.spec.vocab)
    placed = [arena.put(trial) for trial in trials]
    for rows in {min(rows, budgets.max_tokens) for rows in (4, 64, 300)}:
        for adapters in (placed, []):
            spans = selfcheck.trial_spans(rows, adapters, kv_cache, budgets.max_sequences)
            selfcheck.check_kernels(calls, ops, kv_cache, spans)
    selfcheck.check_sampler(sampler, weights.spec.vocab, weights.embedding.device)
    for trial in placed:
        arena.free(trial)

    progress(f"Capturing {len(buckets.all())} CUDA graphs")
    forward, cuda_graphs = GraphedDecoder(decoder, ops), True
    try:
        forward.capture()
    except CaptureError as error:
        progress(f"Running eagerly, which is slower: the model cannot be captured ({error})")
        cuda_graphs = False
    linear_ops = ReferenceLinear(_DETERMINISTIC_ROWS if config.deterministic else None)
    limit = SizeLimit.of(budgets.adapter_bytes, budgets.adapter_host_bytes)
    store = CudaStore(weights, wake, limit, arena)
    return Backend(forward, sampler, linear_ops, cuda_graphs), store


def compile_kernels(calls: list[OpCall], ops: CudaOps, sampler: CudaSampler, vocab: int) -> None:
    """Run every op on empty batches. Threads help, as most of a compilation is outside the GIL."""
    # Buckets compile to the same kernels unless they differ in these.
    kinds = {
        (b.lora, replace(b.tuning, attention_splits=min(b.tuning.attention_splits, 2))): b
        for b in ops.buckets.all()
    }
    like = ops.buckets.all()[0].buffer
    logits = like.new_zeros(1, vocab, dtype=torch.float32)
    sampling = SamplingBatch(like.new_zeros(1, dtype=torch.int64), logits.new_zeros(1, 4), True)
    first, *launches = [
        partial(getattr(ops, call.op), *call.with_activations(torch.zeros_like), batch)
        for batch in kinds.values()
        for call in calls
    ]
    first()  # The first launch sets Triton up, which is not thread-safe.
    launches.insert(0, partial(sampler, logits, sampling))
    workers = min(12, len(os.sched_getaffinity(0)))
    with launchers_in_turn(driver.active), ThreadPoolExecutor(workers) as threads:
        list(threads.map(torch.inference_mode()(lambda launch: launch()), launches))


@contextmanager
def launchers_in_turn(active: Any) -> Iterator[None]:
    """Triton 3.6 builds a C module to launch each kernel, and gives them all one name.

    Python loads a module that it has seen before into the last module of that name, so a thread
    could be left with another kernel's launcher.
    """
    make, lock = active.launcher_cls, threading.Lock()

    def make_alone(*arguments: Any) -> Any:
        with lock:
            return make(*arguments)

    active.launcher_cls = make_alone
    try:
        yield
    finally:
        active.launcher_cls = make


def forbid_split_k() -> None:
    """cuBLAS splits long sums by the batch's size, which changes how they round."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
