"""Compiles every kernel at start, so that no request waits for one."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from triton import next_power_of_2
from triton.runtime import driver

from adapters.tokens import MAX_ADDED_TOKENS
from engines.native.backends.cuda import head
from engines.native.backends.cuda.buckets import CudaBatch
from engines.native.backends.cuda.head import CudaLinear
from engines.native.backends.cuda.ops import CudaOps
from engines.native.backends.cuda.sampler import CudaSampler
from engines.native.backends.op_calls import OpCall
from engines.native.sampling.sampler import SamplingBatch
from engines.native.weights.layers import Weights

Launch = Callable[[], object]


def compile_kernels(
    calls: list[OpCall],
    ops: CudaOps,
    linear_ops: CudaLinear,
    sampler: CudaSampler,
    weights: Weights,
) -> None:
    """Run every op on empty batches, and find out where cuBLAS serves."""
    like = weights.embedding
    logits = like.new_zeros(1, weights.spec.vocab, dtype=torch.float32)
    sampling = SamplingBatch(like.new_zeros(1, dtype=torch.int64), logits.new_zeros(1, 4), True)
    with_added_tokens = logits.new_zeros(1, weights.spec.vocab + MAX_ADDED_TOKENS)
    launches: list[Launch] = [
        partial(sampler, one, sampling) for one in (logits, with_added_tokens)
    ]
    for rows in head.TILE_ROWS:
        hidden = like.new_zeros(rows, weights.head.inputs)
        launches.append(partial(linear_ops.logits, hidden, weights.head, []))
    for batch in distinct_buckets(ops):
        for call in calls:
            launches.append(partial(getattr(ops, call.op), *call.with_zeros(batch.rows), batch))
    launch_in_threads(launches)
    try_cublas(ops, weights)


def try_cublas(ops: CudaOps, weights: Weights) -> None:
    like, largest = weights.embedding, ops.buckets.all()[0]
    for linear in {linear.kind: linear for linear in weights.linears}.values():
        x = like.new_empty(largest.rows, linear.inputs).normal_()
        for batch in ops.buckets.all():
            if batch.tuning.cublas and not batch.lora:
                ops.gemms.try_cublas(x[: batch.rows], linear, batch.tuning)


def distinct_buckets(ops: CudaOps) -> list[CudaBatch]:
    """Return the smallest of each set of buckets that run the same kernels."""
    kinds = {
        (batch.lora, batch.tuning, min(max(next_power_of_2(batch.rows), 16), 512)): batch
        for batch in ops.buckets.all()
    }
    return list(kinds.values())


def launch_in_threads(launches: Iterable[Launch]) -> None:
    """Threads help, as most of a compilation is outside the GIL."""
    first, *others = launches
    driver.active.get_current_target()  # This sets Triton up, which is not thread-safe.
    first()
    workers = min(12, len(os.sched_getaffinity(0)))
    # TMA's descriptors need a current CUDA context, which a thread gets with its first call.
    threads = ThreadPoolExecutor(workers, initializer=torch.cuda.synchronize)
    with launchers_in_turn(driver.active), threads:
        list(threads.map(torch.inference_mode()(_run), others))


def _run(launch: Launch) -> None:
    launch()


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
