"""This module rewrites an adapter into the one form that every release applies exactly.

That is plain LoRA with one rank, a scale of 1, and the same modules in every layer. Upstream
ignores `alpha_pattern`, DoRA and changes to the head, and dies on gaps and unknown keys.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from adapters.adapter import Adapter, LowRank
from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.formats import read_adapter, same_version
from adapters.formats.peft import write_peft
from adapters.identity import AdapterInfo, AdapterRef
from adapters.mix import read_mix
from adapters.sources.faults import raise_if_passing
from engines.trtllm.capacity import Capacity
from engines.trtllm.families import FUSED
from engines.trtllm.header import read_ranks

# Upstream lays out its cache pages and grouped GEMMs for ranks that are multiples of this.
_RANK_STEP = 8


class UnfitError(AdapterError):
    """This engine can never serve this version, so its files need not be read again."""


@dataclass(frozen=True)
class Normalised:
    info: AdapterInfo
    rank: int
    nbytes: int
    padded_bytes: int
    """The executor's own copy takes this much host memory, with every module as the widest."""

    @property
    def is_mix(self) -> bool:
        return self.info.format == "mix"

    @property
    def key(self) -> str:
        """Return what names the copy. With the short digest, one adapter could pose as another."""
        return self.info.content_hash


def write_normalised(ref: AdapterRef, folder: Path, capacity: Capacity) -> Normalised:
    """Write the normalised copy, or raise `AdapterError` if it would be inexact. This blocks."""
    try:
        _check_size(ref, _header_ranks(ref, capacity), capacity)
        read = partial(_read, capacity=capacity)
        adapter = read_mix(ref.parts, read) if ref.parts else read(ref)
        _check(adapter, capacity)
        _check_size(ref, _ranks(adapter), capacity)
        return _write(_unfused(adapter, capacity), folder, capacity)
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


def _header_ranks(ref: AdapterRef, capacity: Capacity) -> Counter[str]:
    """Return each module's rank, as far as headers tell. In a mix, the parts' ranks add up."""
    if ref.parts:
        return sum((_header_ranks(part.adapter, capacity) for part in ref.parts), Counter())
    with same_version(ref):
        return Counter(read_ranks(Path(ref.path), capacity.spec))


def _read(ref: AdapterRef, capacity: Capacity) -> Adapter:
    with same_version(ref):
        return read_adapter(Path(ref.path), capacity.spec)


def _unfused(adapter: Adapter, capacity: Capacity) -> Adapter:
    """Give each projection of a fused module its own rows of B, and the A that they share."""
    updates = {}
    for module, update in adapter.low_rank.items():
        layer, names = module.removesuffix(_name(module)), _projections(module)
        rows = [capacity.shape.projections[name][0] for name in names]
        for name, b in zip(names, torch.split(update.b, rows), strict=True):
            updates[layer + name] = replace(update, b=b)
    return replace(adapter, low_rank=updates)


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
    return Normalised(adapter.info, rank, *_sizes(rank, projections, capacity))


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
        if missing := [name for name in _projections(module) if name not in capacity.projections]:
            fault = f"LoRA on {_name(module)} of this {capacity.shape.model_type} model"
            cause = capacity.left_out.get(missing[0])
            faults.append(f"{fault}: {cause}" if cause else fault)
    if faults:
        raise UnfitError(
            f"{capacity.engine} would not apply {faults[0]}. Serve this adapter with "
            "--engine native, or merge it into the model."
        )


def _check_size(ref: AdapterRef, ranks: Mapping[str, int], capacity: Capacity) -> None:
    if not ranks:
        return
    if (rank := max(ranks.values())) > capacity.max_rank:
        subject = "The parts of the mix add up to" if ref.parts else "The adapter has"
        raise UnfitError(
            f"{subject} rank {rank}, and {capacity.engine} was started for at most "
            f"{capacity.max_rank}. Restart with --engine-option lora_config.max_lora_rank={rank}, "
            "or rebuild a prebuilt engine with that rank."
        )
    file_bytes, padded_bytes = _sizes(*_layout(ranks, capacity), capacity)
    limits: dict[str, tuple[int, int | None]] = {
        "adapter_folder": (file_bytes, capacity.folder_bytes)
    }
    if ref.parts:
        limits["mix_leak"] = padded_bytes, capacity.mix_leak_bytes
    else:
        limits["adapter_leak"] = padded_bytes, capacity.leak_bytes
    for name, (nbytes, budget) in limits.items():
        if budget is not None and nbytes > budget:
            raise UnfitError(
                f"The adapter's copy for {capacity.engine} takes {nbytes:,} bytes, and the limit "
                f"is {budget:,}. Raise --engine-option loraplex.{name}_bytes."
            )


def _sizes(rank: int, projections: set[str], capacity: Capacity) -> tuple[int, int]:
    """Return the bytes of a copy as it is, and with every module padded to the widest one."""
    widths = [sum(capacity.shape.projections[name]) for name in projections]
    per_width = rank * capacity.shape.layers * getattr(torch, capacity.dtype).itemsize
    return per_width * sum(widths), per_width * len(widths) * max(widths, default=0)


def _layout(ranks: Mapping[str, int], capacity: Capacity) -> tuple[int, set[str]]:
    """Return the rank and the projections of the copy, given the rank of each module."""
    rank = min(math.ceil(max(ranks.values()) / _RANK_STEP) * _RANK_STEP, capacity.max_rank)
    projections = {name for module in ranks for name in _projections(module)}
    # Upstream computes each of these groups as one projection, and matches outputs by position.
    for group in FUSED.values():
        if projections.intersection(group):
            projections.update(group)
    return rank, projections & capacity.projections


def _ranks(adapter: Adapter) -> dict[str, int]:
    return {module: update.rank for module, update in adapter.low_rank.items()}


def _projections(module: str) -> tuple[str, ...]:
    """Return the projections of upstream that one of the model's modules computes."""
    return FUSED.get(_name(module), (_name(module),))


def _name(module: str) -> str:
    return module.split(".", 3)[3] if module.startswith("model.layers.") else module
