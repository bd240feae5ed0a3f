"""This module turns the updates of experts into PEFT's fused layout."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from adapters.adapter import LowRank
from adapters.spec import DOWN, GATE, GATE_UP, UP, ModelSpec

Wrapped = tuple[str, str, LowRank]
"""The parameter that an update is for, the name of its wrapper in the file, and the update."""


def fuse_experts(updates: Mapping[str, LowRank], spec: ModelSpec) -> list[Wrapped]:
    """Return each update with its factors as PEFT stores them. Its rank is `len(a) // experts`."""
    fused = []
    for module, sizes in spec.experts.items():
        gate, up, down = (updates.get(f"{module}.{projection}") for projection in (GATE, UP, DOWN))
        if gate or up:
            wrapper = f"{module}.base_layer" if down else module
            joined = _gate_and_up(gate, up, sizes.count)
            fused.append((f"{module}.{GATE_UP}", wrapper, _flat(joined, sizes.count)))
        if down:
            fused.append((f"{module}.{DOWN}", module, _flat(down, sizes.count)))
    return fused


def _gate_and_up(gate: LowRank | None, up: LowRank | None, count: int) -> LowRank:
    if gate and up and gate.a is up.a and gate.scale == up.scale and gate.b.shape == up.b.shape:
        return LowRank(gate.a, torch.cat([gate.b, up.b], dim=1), gate.scale)
    # The ranks lie side by side, and each is zero for the other projection's outputs.
    a, b = [], []
    for update, before in (gate, False), (up, True):
        if update:
            width = update.b.shape[1]
            padding = (0, 0, width, 0) if before else (0, 0, 0, width)
            a.append(update.a.float().expand(count, -1, -1))
            b.append(F.pad(update.b.float() * update.scale, padding).expand(count, -1, -1))
    return LowRank(torch.cat(a, dim=1), torch.cat(b, dim=2), 1.0)


def _flat(update: LowRank, count: int) -> LowRank:
    a, b = update.a.expand(count, -1, -1), update.b.expand(count, -1, -1)
    return LowRank(a.flatten(0, 1), b.permute(1, 2, 0).flatten(1), update.scale)
