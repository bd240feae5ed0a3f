"""An adapter's changes to the rows of the embedding and the head, which are called the tables.

Only the rows that differ from the base model's are kept, even if the file has a whole table.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from adapters.adapter import Adapter, TokenRows
from engines.native.weights.layers import Weights

ADDED_HEAD = "added head"
"""This name stands for the part of a resized head that lies beyond the base model's rows."""

_COMPARED_VALUES = 2**23
"""Tables are compared in pieces of this size, which take little GPU memory."""

Fields = dict[str, Tensor]


def changed_rows(adapter: Adapter, module: str, base: Weights) -> TokenRows | None:
    """Return the rows of a table that are new or differ, in the order of their ids."""
    table, trained = adapter.replaced.get(f"{module}.weight"), adapter.token_rows.get(module)
    if table is None:
        if trained is None:
            return None
        token_ids, order = trained.token_ids.sort()
        return TokenRows(token_ids, trained.rows[order])
    changed = _differs(table, base.weight(module))
    if trained:
        changed[trained.token_ids] = True
    elif changed.all():
        return TokenRows(torch.arange(len(table)), table)
    token_ids = changed.nonzero()[:, 0]
    rows = table[token_ids].to(base.embedding.dtype)
    if trained:
        rows[torch.searchsorted(token_ids, trained.token_ids)] = trained.rows.to(rows)
    return TokenRows(token_ids, rows) if len(rows) else None


def whole_table(original: Tensor, changed: TokenRows | None, vocab: int) -> Tensor:
    """Return the table as the adapter has it, with `vocab` rows."""
    if changed is None:
        return original[:vocab]
    table = F.pad(original, (0, 0, 0, vocab - len(original)))
    return table.index_copy_(0, changed.token_ids.to(table.device), changed.rows.to(table))


def fit_embedding(fields: Fields, vocab: int) -> Fields:
    """Give a shrunk embedding's `a` a column for each of the base model's `vocab` ids."""
    if "a" in fields and fields["a"].shape[1] < vocab:
        return fields | {"a": resized(fields["a"], vocab)}
    return fields


def split_head(fields: Fields, vocab: int) -> tuple[Fields, Fields]:
    """Return a resized head's fields for the base model's `vocab` ids, and those for the rest."""
    kept: Fields = {name: fields[name] for name in ("a", "token_ids", "rows") if name in fields}
    for_each_token = {name: fields[name] for name in fields.keys() - kept.keys()}
    kept |= {name: resized(values, vocab) for name, values in for_each_token.items()}
    if "token_ids" not in fields or fields["token_ids"][-1] < vocab:
        return kept, {}
    # Every added row is among the changed ones, and they come last.
    count = int((fields["token_ids"] < vocab).sum())
    added = {name: values[..., vocab:] for name, values in for_each_token.items()}
    added["weight"] = fields["rows"][count:]
    if "a" in fields:
        added["a"] = fields["a"]
    del kept["token_ids"], kept["rows"]
    if count:
        kept |= {"token_ids": fields["token_ids"][:count], "rows": fields["rows"][:count]}
    return kept, added


def resized(values: Tensor, size: int) -> Tensor:
    """Cut the last axis to `size`, or fill it up with zeros."""
    return F.pad(values, (0, size - values.shape[-1]))


def _differs(table: Tensor, original: Tensor) -> Tensor:
    """Return for each row of `table` whether it is new, or differs in the served dtype."""
    shared, step = min(len(table), len(original)), max(1, _COMPARED_VALUES // table.shape[1])
    pieces = zip(table[:shared].split(step), original[:shared].split(step), strict=True)
    differs = torch.cat([(saved.to(own) != own).any(dim=1) for saved, own in pieces])
    return F.pad(differs.cpu(), (0, len(table) - shared), value=True)
