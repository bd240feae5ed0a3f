"""This module detects and repairs experts whose B was trained in another order than PEFT's.

PEFT gives column `c` of a fused B to expert `c % experts`. Older releases of Unsloth gave it to
expert `c // rank`, and their files do not say so. Such a file loads, and answers badly.
"""

from dataclasses import replace

import torch
from torch import Tensor

from adapters.adapter import Adapter

_CLEARLY = 3
"""One order explains the columns' sizes clearly better if it explains this many times as much."""
_LEAST_EXPLAINED = 0.3


def looks_grouped_by_expert(adapter: Adapter) -> bool:
    """Say whether the sizes of B's columns suggest Unsloth's older order.

    B starts at zero and grows with the tokens that an expert gets, so the columns of one expert
    are alike in size.
    """
    as_read, if_grouped = [], []
    for update in adapter.low_rank.values():
        if update.b.dim() == 3 and len(update.b) > 1 and update.rank > 1:
            sizes = torch.linalg.vector_norm(update.b, dim=1, dtype=torch.float32)
            as_read.append(_explained_by_rows(sizes))
            if_grouped.append(_explained_by_rows(sizes.T.reshape(sizes.shape)))
    least = max(_CLEARLY * sum(as_read), _LEAST_EXPLAINED * len(as_read))
    return sum(if_grouped) > least


def regrouped(adapter: Adapter) -> Adapter:
    """Return the adapter that its fused file stands for, if that is in Unsloth's older order."""
    low_rank = dict(adapter.low_rank)
    for module, update in adapter.low_rank.items():
        if update.b.dim() == 3:
            experts, outputs, rank = update.b.shape
            as_stored = update.b.permute(1, 2, 0).reshape(outputs, experts, rank)
            low_rank[module] = replace(update, b=as_stored.permute(1, 0, 2))
    return replace(adapter, low_rank=low_rank)


def _explained_by_rows(sizes: Tensor) -> float:
    """Return the share of the variance that lies between the rows."""
    return float(sizes.mean(dim=1).var(correction=0) / sizes.var(correction=0).clamp(min=1e-30))
