"""The CPU's back ends: our C kernels where they serve, and else the reference ops."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from engines.native.backends import selfcheck
from engines.native.backends.backend import TURNED_OFF, Backend
from engines.native.backends.cpu.build import Library, UnavailableError, for_this_machine
from engines.native.backends.cpu.ops import CpuBatch, CpuOps
from engines.native.backends.interface import Ops
from engines.native.backends.op_calls import list_op_calls
from engines.native.backends.reference.ops import ReferenceOps
from engines.native.execution.batch import Inputs, Span
from engines.native.execution.kv_cache import KVCache
from engines.native.lora.packing import PlacedAdapter
from engines.native.models.decoder import Decoder
from engines.native.models.llama import Llama
from engines.native.sampling import sampler


def choose(
    dtype: str, family: type | None, progress: Callable[[str], None]
) -> tuple[str, Library | None]:
    """Return the dtype for --dtype, and the C kernels if they are to be used."""
    if family is not Llama:
        # PyTorch's ops serve, and float32 is the one dtype in which every family is exact.
        return "float32" if dtype == "auto" else dtype, None
    # AMX multiplies bfloat16 many times faster than any vector unit multiplies float32.
    amx = torch.cpu._is_amx_tile_supported()
    if dtype == "float32" or (dtype == "auto" and not amx):
        try:
            return "float32", for_this_machine()
        except UnavailableError as error:
            progress(f"Running on PyTorch's ops, which is slower than the C kernels: {error}")
    if dtype == "auto":
        dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    return dtype, None


def kernel_backend(decoder: Decoder, kv_cache: KVCache, library: Library) -> Backend:
    ops, calls = CpuOps(decoder.weights, kv_cache, library), list_op_calls(decoder)
    trials = selfcheck.trial_adapters(calls, decoder.weights)
    adapters = [PlacedAdapter(trial, trial.data) for trial in trials]
    spans = selfcheck.trial_spans(32, adapters, kv_cache, max_sequences=3)
    selfcheck.check_kernels(calls, ops, kv_cache, spans)

    def forward(inputs: Inputs, spans: list[Span]) -> Tensor:
        # Only Llama's block gets here, and it calls no op that the C kernels lack.
        return decoder.forward(inputs, cast(Ops[CpuBatch], ops), ops.prepare(spans))

    return Backend(forward, sampler.sample, ops.linear_ops)


def reference_backend(decoder: Decoder, kv_cache: KVCache, asked: bool | None) -> Backend:
    """`asked` is the value of --deterministic."""
    deterministic, reason = bool(asked), None
    if asked is None:
        reason = "PyTorch's ops would be slower; --deterministic asks for it"
    elif not asked:
        reason = TURNED_OFF
    ops = ReferenceOps(kv_cache, deterministic)
    onednn: Any = torch.backends.mkldnn

    def forward(inputs: Inputs, spans: list[Span]) -> Tensor:
        # For a decode row's tiny matmuls, setting oneDNN up takes longer than torch's own loops.
        # The base weights are in its layout, and go through it regardless.
        before = onednn.enabled
        onednn.enabled = deterministic or len(inputs.embedded) > len(spans)
        try:
            return decoder.forward(inputs, ops, ops.prepare(spans))
        finally:
            onednn.enabled = before

    return Backend(forward, sampler.sample, ops.linear_ops, not_deterministic_because=reason)
