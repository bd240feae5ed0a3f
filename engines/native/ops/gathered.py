"""Low-rank updates for a few rows of many adapters, in six ops however many adapters there are.

With one or two rows an adapter, PyTorch's cost for each op far exceeds the arithmetic. So all rows
meet all `a`s in one product, and an embedding bag then sums each row's own rows of `b`.
"""

import math
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.ops.interface import Group
from engines.native.weights import Linear

FEW_ROWS = 16
"""The most rows to gather at once: the wasted part of the first product grows with its square."""

Ranks = tuple[tuple[int, tuple[int, ...]], ...]
"""For each group: its rows, and its rank in each module."""


def gathered_delta(x: Tensor, linear: Linear, groups: list[Group]) -> Tensor | None:
    """`(x @ a.T) @ b` for adjacent groups, or None if none of them adapts `linear`."""
    factors = [g.adapter.factors(linear.modules) if g.adapter else None for g in groups]
    if not (present := [own for own in factors if own]):
        return None
    absent = (0,) * len(linear.modules)
    ranks = tuple(
        (group.end - group.start, own.ranks if own else absent)
        for group, own in zip(groups, factors, strict=True)
    )
    picks, rows, bags = _indices(ranks, linear.widths, x.device)
    a = _joined([part for own in present for part in own.a]).view(-1, x.shape[1])
    b = _joined([part for own in present for part in own.b]).view(-1, math.gcd(*linear.widths))
    low = F.linear(x, a).view(-1).index_select(0, picks)
    return torch.embedding_bag(b, rows, bags, per_sample_weights=low)[0].view(len(x), -1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@lru_cache(maxsize=64)
def _indices(ranks: Ranks, widths: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    """A bag is a piece of an output row; each term is an element of `low` times a row of `b`."""
    piece, total = math.gcd(*widths), sum(sum(own) for _, own in ranks)
    picks, rows, sizes = [], [], []
    row = first_rank = first_row = 0
    for count, own in ranks:
        own_picks, own_rows, own_sizes = [], [], []
        for rank, width in zip(own, widths, strict=True):
            pieces = width // piece
            own_picks.append(np.tile(first_rank + np.arange(rank), pieces))
            own_rows.append(first_row + np.arange(rank * pieces).reshape(rank, pieces).T.ravel())
            own_sizes += [rank] * pieces
            first_rank, first_row = first_rank + rank, first_row + rank * pieces
        picks += [np.concatenate(own_picks) + (row + index) * total for index in range(count)]
        rows += own_rows * count
        sizes += own_sizes * count
        row += count
    parts = np.concatenate(picks), np.concatenate(rows), np.cumsum([0, *sizes[:-1]])
    return tuple(torch.from_numpy(part).to(device) for part in parts)
