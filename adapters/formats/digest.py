"""This module assembles checked tensors into an `Adapter`, and computes its two hashes."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter

import torch
import xxhash
from blake3 import blake3
from torch import Tensor

from adapters.adapter import CLASSIFIER, Adapter, LowRank, TokenRows
from adapters.identity import AdapterInfo
from adapters.shape import HEAD, HEAD_NAMES
from adapters.spec import layer_of, name_in_layer


def make_adapter(
    format: str,
    low_rank: Mapping[str, LowRank],
    replaced: Mapping[str, Tensor],
    token_rows: Mapping[str, TokenRows],
    tower_tensors: int = 0,
    *,
    classifier: Tensor | None = None,
    invocation_tokens: tuple[int, ...] = (),
) -> Adapter:
    whole = _with_classifier(replaced, classifier)
    if invocation_tokens:
        whole["alora.invocation_tokens"] = torch.tensor(invocation_tokens)
    digest = _digest(low_rank, whole, token_rows)
    content_hash = _content_hash(low_rank, whole, token_rows)
    ranks = tuple(sorted({update.rank for update in low_rank.values()}))
    info = AdapterInfo(
        format,
        digest,
        ranks,
        tower_tensors,
        content_hash,
        num_labels=0 if classifier is None else len(classifier),
        invocation_tokens=invocation_tokens,
    )
    return Adapter(info, low_rank, replaced, token_rows, classifier)


def _with_classifier(
    replaced: Mapping[str, Tensor], classifier: Tensor | None
) -> dict[str, Tensor]:
    whole = dict(replaced)
    if classifier is not None:
        whole[f"{CLASSIFIER}.weight"] = classifier
    return whole


def _digest(
    low_rank: Mapping[str, LowRank],
    replaced: Mapping[str, Tensor],
    token_rows: Mapping[str, TokenRows],
) -> str:
    """Return the short hash that users see. Its value is public, so what it covers is fixed."""
    digest = xxhash.xxh3_64()
    for module in sorted(low_rank, key=_hashed_name):
        # The scale is hashed as float32, which is how it is applied, because alpha / r may differ
        # in the last bit of a float64 once it has been written and read again.
        digest.update(struct.pack("<f", low_rank[module].scale))
    tensors = _tensors(low_rank, replaced, token_rows, _hashed_name)
    for name, tensor in sorted(tensors, key=itemgetter(0)):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(_bytes_of(tensor))
    return digest.hexdigest()


def _content_hash(
    low_rank: Mapping[str, LowRank],
    replaced: Mapping[str, Tensor],
    token_rows: Mapping[str, TokenRows],
) -> str:
    """Return the hash on which caches are keyed. Two adapters never give it the same bytes.

    The digest's input would not do: it shortens names, and does not say where its scales end. Here
    one line of JSON has the scales and the full names, and fixes the length of all that follows.
    """
    tensors = sorted(_tensors(low_rank, replaced, token_rows), key=itemgetter(0))
    scales = [(name, struct.pack("<f", low_rank[name].scale).hex()) for name in sorted(low_rank)]
    layout = [(name, str(tensor.dtype), tensor.shape) for name, tensor in tensors]
    content_hash = blake3(f"{json.dumps([scales, layout])}\n".encode())
    for _, tensor in tensors:
        content_hash.update(_bytes_of(tensor))
    return content_hash.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def count_bytes(adapter: Adapter) -> int:
    """Return the size in the files' dtypes. A tensor that two modules share counts once."""
    whole = _with_classifier(adapter.replaced, adapter.classifier)
    tensors = _tensors(adapter.low_rank, whole, adapter.token_rows)
    return sum({id(tensor): tensor.nbytes for _, tensor in tensors}.values())


def _tensors(
    low_rank: Mapping[str, LowRank],
    replaced: Mapping[str, Tensor],
    token_rows: Mapping[str, TokenRows],
    rename: Callable[[str], str] = str,
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in replaced.items():
        module, _, parameter = name.rpartition(".")
        yield f"{rename(module)}.{parameter}", tensor
    parts: list[tuple[str, LowRank | TokenRows]] = [*low_rank.items(), *token_rows.items()]
    for module, part in parts:
        for field, value in vars(part).items():
            if isinstance(value, Tensor):
                yield f"{rename(module)}:{field}", value


def _hashed_name(module: str) -> str:
    """Give the module a Llama's prefix, so that the digest does not depend on the model's own.

    An adapter then has one digest for a vision checkpoint, for its text model and without a model.
    """
    if (layer := layer_of(module)) is not None:
        return f"model.layers.{layer}.{name_in_layer(module)}"
    return HEAD if module in HEAD_NAMES else f"model.{module.rpartition('.')[2]}"
