"""This module assembles checked tensors into an `Adapter`, and computes its digest."""

import hashlib
import struct
from collections.abc import Iterator, Mapping
from operator import itemgetter

import torch
import xxhash
from torch import Tensor

from adapters.adapter import Adapter, LowRank, TokenRows
from adapters.identity import AdapterInfo
from adapters.shape import HEAD, HEAD_NAMES
from adapters.spec import layer_of, name_in_layer


def make_adapter(
    format: str,
    low_rank: Mapping[str, LowRank],
    replaced: Mapping[str, Tensor],
    token_rows: Mapping[str, TokenRows],
    tower_tensors: int = 0,
) -> Adapter:
    digest, content_hash = xxhash.xxh3_64(), hashlib.sha256()
    for piece in _hashed_pieces(low_rank, replaced, token_rows):
        digest.update(piece)
        content_hash.update(piece)
    ranks = tuple(sorted({update.rank for update in low_rank.values()}))
    info = AdapterInfo(format, digest.hexdigest(), ranks, tower_tensors, content_hash.hexdigest())
    return Adapter(info, low_rank, replaced, token_rows)


def _hashed_pieces(
    low_rank: Mapping[str, LowRank],
    replaced: Mapping[str, Tensor],
    token_rows: Mapping[str, TokenRows],
) -> Iterator[bytes | memoryview]:
    for module in sorted(low_rank, key=_hashed_name):
        # The scale is hashed as float32, which is how it is applied, because alpha / r may differ
        # in the last bit of a float64 once it has been written and read again.
        yield struct.pack("<f", low_rank[module].scale)
    for name, tensor in sorted(_tensors(low_rank, replaced, token_rows), key=itemgetter(0)):
        yield f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode()
        yield tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def count_bytes(adapter: Adapter) -> int:
    """Return the size in the files' dtypes. A tensor that two modules share counts once."""
    tensors = _tensors(adapter.low_rank, adapter.replaced, adapter.token_rows)
    return sum({id(tensor): tensor.nbytes for _, tensor in tensors}.values())


def _tensors(
    low_rank: Mapping[str, LowRank],
    replaced: Mapping[str, Tensor],
    token_rows: Mapping[str, TokenRows],
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in replaced.items():
        module, _, parameter = name.rpartition(".")
        yield f"{_hashed_name(module)}.{parameter}", tensor
    parts: list[tuple[str, LowRank | TokenRows]] = [*low_rank.items(), *token_rows.items()]
    for module, part in parts:
        for field, value in vars(part).items():
            if isinstance(value, Tensor):
                yield f"{_hashed_name(module)}:{field}", value


def _hashed_name(module: str) -> str:
    """Give the module a Llama's prefix, so that the digest does not depend on the model's own.

    An adapter then has one digest for a vision checkpoint, for its text model and without a model.
    """
    if (layer := layer_of(module)) is not None:
        return f"model.layers.{layer}.{name_in_layer(module)}"
    return HEAD if module in HEAD_NAMES else f"model.{module.rpartition('.')[2]}"
