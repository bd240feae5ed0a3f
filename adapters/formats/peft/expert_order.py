"""This module tells how a file orders its experts, without the base model.

PEFT gives column `c` of a fused B to expert `c % experts`. Older releases of Unsloth gave it to
expert `c // rank`, and their files do not say so. Such a file loads, and answers badly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from adapters.formats.peft import tinker
from adapters.formats.peft.experts import has_known_order, is_fused
from adapters.formats.peft.keys import parse_key
from adapters.formats.tensors import read_shapes, read_tensors
from adapters.sources.files import AdapterFiles
from adapters.sources.peft_config import PeftConfig, read_peft_config

_CLEARLY = 3
"""One order explains the columns' sizes clearly better if it explains this many times as much."""
_LEAST_EXPLAINED = 0.3


def is_peft_layout(names: Iterable[str], config: PeftConfig) -> bool:
    """Say whether PEFT itself can be relied on to read the experts and modules of this file."""
    is_usual = config.lora_B_layout != "grouped_by_expert" and has_known_order(config.peft_version)
    return all(
        is_usual and is_fused(key.parameter)
        if key.role == "experts_b"
        else not tinker.is_tinkers(key.module)
        for key in filter(None, map(parse_key, names))
    )


def unmarked_factors(files: AdapterFiles) -> list[str]:
    """List the fused B matrices, if the config does not say in which order they are."""
    if files.format != "peft" or read_peft_config(files.config).lora_B_layout:
        return []
    keys = {name: parse_key(name) for name in read_shapes(files.weights)}
    of_experts = {name: key for name, key in keys.items() if key and key.role == "experts_b"}
    return [name for name, key in of_experts.items() if is_fused(key.parameter)]


def looks_grouped_by_expert(files: AdapterFiles, experts: int) -> bool:
    """Say whether the sizes of B's columns suggest Unsloth's older order.

    B starts at zero and grows with the tokens that an expert gets, so the columns of one expert
    are alike in size.
    """
    tensors, as_read, if_grouped = read_tensors(files.weights), [], []
    for name in unmarked_factors(files):
        sizes = torch.linalg.vector_norm(tensors[name], dim=0, dtype=torch.float32)
        if sizes.numel() > experts and sizes.numel() % experts == 0:
            as_read.append(_explained_by_rows(sizes.view(-1, experts).T))
            if_grouped.append(_explained_by_rows(sizes.view(experts, -1)))
    least = max(_CLEARLY * sum(as_read), _LEAST_EXPLAINED * len(as_read))
    return sum(if_grouped) > least


def _explained_by_rows(sizes: Tensor) -> float:
    """Return the share of the variance that lies between the rows."""
    return float(sizes.mean(dim=1).var(correction=0) / sizes.var(correction=0).clamp(min=1e-30))
