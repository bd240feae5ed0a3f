"""The vocabularies of adapters that add tokens or have resized tables.

Their rows are sampled apart from all others, from logits with `MAX_ADDED_TOKENS` further columns.
So every other row is computed exactly as it would be without them.
"""

from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from adapters.tokens import MAX_ADDED_TOKENS, AddedTokens
from engines.native.execution.batch import Segment
from engines.native.execution.transfer import upload
from engines.native.scheduling.sequence import Sequence, SequenceGroup

_CACHED_MASKS = 256


class OwnVocabularies:
    def __init__(self, vocab: int, unknown: tuple[int, ...], device: torch.device) -> None:
        """The base model has `vocab` rows, and no token for those in `unknown`."""
        self._vocab = vocab
        self._device = device
        self._unknown = np.array([*unknown, *range(vocab, vocab + MAX_ADDED_TOKENS)])
        self._cached = lru_cache(_CACHED_MASKS)(self._find_unknown)
        # Each request has its own copy of the tokens, and to compare many of them takes time.
        self._by_request: WeakKeyDictionary[SequenceGroup, tuple[Tensor, Tensor]] = (
            WeakKeyDictionary()
        )

    def has_one(self, sequence: Sequence) -> bool:
        adapter = sequence.seq_group.adapter
        if adapter is None:
            return False
        return adapter.placed.packed.vocab != self._vocab or _added_tokens(sequence) is not None

    def unknown(self, sequence: Sequence) -> Tensor:
        """Return the columns for which the sequence's tokenizer has no token."""
        return self._ids_and_mask(sequence)[0]

    def unknown_masks(self, sequences: list[Sequence]) -> Tensor:
        """Return a row for each sequence that is true in its unknown columns."""
        return torch.stack([self._ids_and_mask(sequence)[1] for sequence in sequences])

    def join(self, logits: Tensor, added_logits: Tensor, segments: list[Segment]) -> Tensor:
        """Return both side by side. A column that a row's head lacks is not in its softmax."""
        joined = torch.cat([logits, added_logits], dim=1)
        for segment in segments:
            vocab = segment.adapter.packed.vocab if segment.adapter else self._vocab
            joined[segment.start : segment.end, vocab:].fill_(-torch.inf)
        return joined

    def _ids_and_mask(self, sequence: Sequence) -> tuple[Tensor, Tensor]:
        if sequence.seq_group not in self._by_request:
            self._by_request[sequence.seq_group] = self._cached(_added_tokens(sequence))
        return self._by_request[sequence.seq_group]

    def _find_unknown(self, added: AddedTokens | None) -> tuple[Tensor, Tensor]:
        own = [token.id for token in added.tokens] if added else []
        (ids,) = upload(self._device, self._unknown[~np.isin(self._unknown, own)].tolist())
        mask = ids.new_zeros(self._vocab + MAX_ADDED_TOKENS, dtype=torch.bool)
        return ids, mask.index_fill_(0, ids, True)


def _added_tokens(sequence: Sequence) -> AddedTokens | None:
    adapter = sequence.seq_group.request.adapter
    return adapter.added_tokens if adapter else None
