"""Tinker has names of its own for the head and for the parts of Qwen3.5's `in_proj_qkv`."""

import re

import torch

from adapters.adapter import LowRank

HEAD = "unembed_tokens"
_PART = re.compile(r"(?P<layer>.*\.linear_attn)\.in_proj_(?P<part>[qkv])")


def whole_of(module: str) -> str | None:
    """Return the `in_proj_qkv` that this module is a part of, if it is one."""
    found = _PART.fullmatch(module)
    return f"{found['layer']}.in_proj_qkv" if found else None


def is_tinkers(module: str) -> bool:
    return module.rpartition(".")[2] == HEAD or whole_of(module) is not None


def rows_of(part: str, outputs: int, values: int) -> slice:
    """Return a part's rows among the `outputs`. Queries and keys are equally wide."""
    keys = (outputs - values) // 2
    rows = {"q": slice(0, keys), "k": slice(keys, 2 * keys), "v": slice(2 * keys, outputs)}
    return rows[part[-1]]


def joined(parts: list[tuple[slice, LowRank]], outputs: int) -> LowRank:
    """Return one update for the whole. Each part keeps its own ranks, so those add up."""
    columns = []
    for rows, update in parts:
        columns.append(torch.zeros(outputs, update.rank))
        columns[-1][rows] = update.b.float() * update.scale
    return LowRank(torch.cat([update.a for _, update in parts]), torch.cat(columns, dim=1), 1.0)
