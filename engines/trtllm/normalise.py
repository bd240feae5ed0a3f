"""This module rewrites an adapter into the one form that every release applies exactly.

That is plain LoRA with one rank, a scale of 1, and the same modules in every layer. Upstream
ignores `alpha_pattern`, DoRA and changes to the head, and dies on gaps and unknown keys.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError

from adapters.adapter import Adapter, LowRank
from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.formats import read_adapter, same_version
from adapters.formats.peft import write_peft
from adapters.identity import AdapterInfo, AdapterRef
from adapters.sources.faults import raise_if_passing
from engines.trtllm.capacity import Capacity
from engines.trtllm.header import read_ranks

# Upstream computes each of these groups as one projection, and matches outputs by position.
_FUSED = (
    {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
    {"mlp.gate_proj", "mlp.up_proj"},
)
# Upstream lays out its cache pages and grouped GEMMs for ranks that are multiples of this.
_RANK_STEP = 8


class UnfitError(AdapterError):
    """This engine can never serve this version, so its files need not be read again."""


@dataclass(frozen=True)
class Normalised:
    info: AdapterInfo
    rank: int
    nbytes: int

    @property
    def key(self) -> str:
        """Return what names the copy. With the short digest, one adapter could pose as another."""
        return self.info.content_hash


def write_normalised(ref: AdapterRef, folder: Path, capacity: Capacity) -> Normalised:
    """Write the normalised copy, or raise `AdapterError` if it would be inexact. This blocks."""
    try:
        with same_version(ref):
            if ranks := read_ranks(Path(ref.path), capacity.shape):
                _check_size(ranks, capacity)
            adapter = read_adapter(Path(ref.path), capacity.shape)
        _check(adapter, capacity)
        _check_size(_ranks(adapter), capacity)
        return _write(adapter, folder, capacity)
    except (MemoryError, OSError, RuntimeError) as error:
        raise_if_passing(error)
        raise


def cannot_write(capacity: Capacity, error: Exception) -> AdapterUnavailableError:
    return AdapterUnavailableError(
        f"Cannot write the adapter's copy for {capacity.engine}: {error}. Try again. If it recurs, "
        "point TMPDIR at a folder with more room, or raise the limit on open files."
    )


def write_probe(projections: Iterable[str], folder: Path, capacity: Capacity) -> None:
    """Write a random adapter on these projections, strong enough to change any model's answer."""
    random = torch.Generator().manual_seed(0)
    rank, updates = min(_RANK_STEP, capacity.max_rank), {}
    for name in sorted(projections):
        outputs, inputs = capacity.shape.projections[name]
        for layer in range(capacity.shape.layers):
            a = torch.randn(rank, inputs, generator=random) / inputs**0.5
            b = torch.randn(outputs, rank, generator=random) / rank**0.5
            updates[f"model.layers.{layer}.{name}"] = LowRank(a, b, 1.0)
    _write(Adapter(AdapterInfo("peft", "", (rank,)), updates), folder, capacity)


def _write(adapter: Adapter, folder: Path, capacity: Capacity) -> Normalised:
    rank, projections = _layout(_ranks(adapter), capacity)
    dtype, updates = getattr(torch, capacity.dtype), {}
    for name in sorted(projections):
        outputs, inputs = capacity.shape.projections[name]
        for layer in range(capacity.shape.layers):
            module = f"model.layers.{layer}.{name}"
            a, b = torch.zeros(rank, inputs, dtype=dtype), torch.zeros(outputs, rank, dtype=dtype)
            if update := adapter.low_rank.get(module):
                a[: update.rank] = update.a
                b[:, : update.rank] = update.b.float() * update.scale
                if not (a.isfinite().all() and b.isfinite().all()):
                    raise UnfitError(
                        f"The weights of {module} overflow {capacity.dtype} once scaled. Serve the "
                        "model with --dtype bfloat16."
                    )
            updates[module] = LowRank(a, b, 1.0)
    try:
        write_peft(Adapter(adapter.info, updates), folder, capacity.shape)
    except (OSError, SafetensorError) as error:
        raise cannot_write(capacity, error) from error
    return Normalised(adapter.info, rank, sum(u.a.nbytes + u.b.nbytes for u in updates.values()))


def _check(adapter: Adapter, capacity: Capacity) -> None:
    faults = [] if adapter.vocab_size is None else ["the resized tables of added tokens"]
    faults += [f"a fully trained {name}" for name in adapter.replaced]
    faults += [f"trainable tokens in {name}" for name in adapter.token_rows]
    if adapter.classifier is not None:
        faults.append("a classifier head")
    if adapter.info.invocation_tokens:
        faults.append("the invocation tokens of an activated LoRA")
    for module, update in adapter.low_rank.items():
        if update.magnitude is not None:
            faults.append("DoRA")
        if update.bias is not None:
            faults.append("lora_bias")
        if _projection(module) not in capacity.projections:
            faults.append(
                f"LoRA on {_projection(module)} of this {capacity.shape.model_type} model"
            )
    if faults:
        raise UnfitError(
            f"{capacity.engine} would not apply {faults[0]}. Serve this adapter with "
            "--engine native, or merge it into the model."
        )


def _check_size(ranks: Mapping[str, int], capacity: Capacity) -> None:
    if (rank := max(ranks.values())) > capacity.max_rank:
        raise UnfitError(
            f"The adapter has rank {rank}, and {capacity.engine} was started for at most "
            f"{capacity.max_rank}. Restart with --engine-option lora_config.max_lora_rank={rank}, "
            "or rebuild a prebuilt engine with that rank."
        )
    rank, projections = _layout(ranks, capacity)
    width = sum(sum(capacity.shape.projections[name]) for name in projections)
    nbytes = rank * width * capacity.shape.layers * getattr(torch, capacity.dtype).itemsize
    budgets = {"folder": capacity.folder_bytes, "leak": capacity.leak_bytes}
    for name, budget in budgets.items():
        if nbytes > budget:
            raise UnfitError(
                f"The adapter's copy for {capacity.engine} takes {nbytes:,} bytes, and the limit "
                f"is {budget:,}. Raise --engine-option loraplex.adapter_{name}_bytes."
            )


def _layout(ranks: Mapping[str, int], capacity: Capacity) -> tuple[int, set[str]]:
    """Return the rank and the projections of the copy, given the rank of each module."""
    rank = min(math.ceil(max(ranks.values()) / _RANK_STEP) * _RANK_STEP, capacity.max_rank)
    projections = {_projection(module) for module in ranks}
    for group in _FUSED:
        if group & projections:
            projections |= group
    return rank, projections & capacity.projections


def _ranks(adapter: Adapter) -> dict[str, int]:
    return {module: update.rank for module, update in adapter.low_rank.items()}


def _projection(module: str) -> str:
    return module.split(".", 3)[3] if module.startswith("model.layers.") else module
