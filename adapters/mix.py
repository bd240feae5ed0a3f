"""This module joins adapters into a weighted mix, as PEFT's `cat` combination does.

The mix is an adapter like any other, whose rank is the sum of its parts' ranks. So the kernels, the
caches and the scheduler need to know nothing of it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from adapters.adapter import Adapter, LowRank
from adapters.errors import AdapterError
from adapters.formats.digest import make_adapter
from adapters.identity import AdapterRef, MixPart


def read_mix(parts: Sequence[MixPart], read: Callable[[AdapterRef], Adapter]) -> Adapter:
    """Read each part with `read`, and return their mix. An error names the part at fault."""
    updates: defaultdict[str, list[LowRank]] = defaultdict(list)
    for part in parts:
        try:
            adapter = read(part.adapter)
            _check(adapter, part.adapter)
        except AdapterError as error:
            raise type(error)(f"Adapter {part.adapter.name!r} cannot be mixed. {error}") from None
        for module, update in adapter.low_rank.items():
            updates[module].append(replace(update, scale=update.scale * part.scale))
    low_rank = {module: _concatenate(scaled) for module, scaled in updates.items()}
    return make_adapter("mix", low_rank, replaced={}, token_rows={})


def _check(adapter: Adapter, ref: AdapterRef) -> None:
    faults = ["added tokens"] if ref.added_tokens or adapter.vocab_size else []
    faults += [f"a fully trained {name}" for name in adapter.replaced]
    faults += [f"trainable tokens in {name}" for name in adapter.token_rows]
    if any(update.magnitude is not None for update in adapter.low_rank.values()):
        faults.append("DoRA")
    if adapter.classifier is not None:
        faults.append("a classifier head")
    if adapter.info.invocation_tokens:
        faults.append("the invocation tokens of an activated LoRA")
    if faults:
        raise AdapterError(
            f"It has {faults[0]}, and only plain low-rank updates add up exactly. Use it alone."
        )


def _concatenate(updates: list[LowRank]) -> LowRank:
    """Return the update that equals the sum of these, with their scales folded in."""
    a = _join([update.a.float() for update in updates], dim=-2)
    b = _join([update.b.float() * update.scale for update in updates], dim=-1)
    biases = [update.bias.float() * update.scale for update in updates if update.bias is not None]
    return LowRank(a, b, scale=1.0, bias=torch.stack(biases).sum(0) if biases else None)


def _join(factors: list[Tensor], dim: int) -> Tensor:
    """A factor that experts share is repeated, unless they share all of these."""
    experts = max(factor.shape[:-2] for factor in factors)
    return torch.cat([factor.expand(*experts, -1, -1) for factor in factors], dim=dim)
