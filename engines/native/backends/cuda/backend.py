"""Builds the GPU's back end: it compiles the kernels, checks them and captures the graphs."""

from collections.abc import Callable
from functools import partial

import torch

from engines.native.backends import selfcheck
from engines.native.backends.backend import Backend
from engines.native.backends.cuda import determinism, head
from engines.native.backends.cuda.buckets import Buckets, bucket_sizes
from engines.native.backends.cuda.card import Card, prefer_shared_memory
from engines.native.backends.cuda.compiling import compile_kernels
from engines.native.backends.cuda.graphs import CaptureError
from engines.native.backends.cuda.head import CudaLinear
from engines.native.backends.cuda.last_layer import graphed
from engines.native.backends.cuda.ops import CudaOps
from engines.native.backends.cuda.sampler import CudaSampler
from engines.native.backends.cuda.tuning import tune
from engines.native.backends.op_calls import list_op_calls
from engines.native.execution.kv_cache import KVCache
from engines.native.lora.arena import Arena
from engines.native.lora.reading import SizeLimit
from engines.native.lora.store import CudaStore
from engines.native.memory import Budgets
from engines.native.models.decoder import Decoder
from engines.protocol import EngineConfig, StartupError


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
    prefer_shared_memory()
    reason = determinism.declined_because(config, weights)
    if reason is None:
        determinism.forbid_split_k()

    progress("Compiling the kernels and checking them against PyTorch")
    calls = list_op_calls(decoder)
    trials = selfcheck.trial_adapters(calls, weights)
    arena = Arena(
        weights, max(budgets.adapter_bytes, trial_bytes, sum(trial.nbytes for trial in trials))
    )
    float32 = weights.embedding.dtype == torch.float32
    tuning = partial(tune, card=Card.current(), deterministic=reason is None, float32=float32)
    sizes = bucket_sizes(budgets.max_tokens)
    buckets = Buckets(weights, kv_cache, sizes, budgets.max_sequences, tuning)
    ops, sampler = CudaOps(weights, kv_cache, arena.memory, buckets), CudaSampler()
    linear_ops = CudaLinear(tuning(1))
    compile_kernels(calls, ops, linear_ops, sampler, weights)
    placed = [arena.put(trial) for trial in trials]
    for rows in {min(rows, budgets.max_tokens) for rows in (4, 24, 64, 128, 300)}:
        for adapters in (placed, []):
            spans = selfcheck.trial_spans(rows, adapters, kv_cache, budgets.max_sequences)
            selfcheck.check_kernels(calls, ops, kv_cache, spans)
    selfcheck.check_head(linear_ops, weights, head.TILE_ROWS)
    selfcheck.check_sampler(sampler, weights.spec.vocab, weights.embedding.device)
    if reason is None:
        reason = determinism.broken_because(calls, ops, kv_cache, placed[-1])
        if reason and config.deterministic:
            raise StartupError(f"--deterministic cannot be honoured: {reason}.")
    for trial in placed:
        arena.free(trial)

    progress(f"Capturing CUDA graphs for {len(buckets.all())} kinds of batch")
    forward, cuda_graphs = graphed(decoder, ops), True
    try:
        forward.capture()
    except CaptureError as error:
        progress(f"Running eagerly, which is slower: the model cannot be captured ({error})")
        cuda_graphs = False
    limit = SizeLimit.of(budgets.adapter_bytes, budgets.adapter_host_bytes)
    store = CudaStore(weights, wake, limit, arena)
    return Backend(forward, sampler, linear_ops, cuda_graphs, reason), store
