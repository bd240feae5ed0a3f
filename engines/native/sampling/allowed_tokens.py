"""`allowed_token_ids`, as bitmasks like those of grammars. They are built on the host."""

from array import array
from weakref import WeakKeyDictionary

import numpy as np

from engines.native.scheduling.sequence import Sequence, SequenceGroup


class AllowedTokens:
    def __init__(self) -> None:
        self._masks: WeakKeyDictionary[SequenceGroup, np.ndarray] = WeakKeyDictionary()

    def restrict(
        self, rows: list[int], masks: "array[int]", sequences: dict[int, Sequence], vocab: int
    ) -> "tuple[list[int], array[int]]":
        """Add the masks of `sequences`, which are keyed by row, to the grammar masks of `rows`.

        Return all the rows that have a mask, and those masks. A row with both kinds keeps only the
        tokens that both allow.
        """
        words = -(-vocab // 64)
        by_row = dict(zip(rows, np.array(masks).reshape(len(rows), words), strict=True))
        for row, sequence in sequences.items():
            mask = self._mask(sequence.seq_group, words)
            by_row[row] = by_row[row] & mask if row in by_row else mask
        return list(by_row), array("q", b"".join(mask.tobytes() for mask in by_row.values()))

    def _mask(self, seq_group: SequenceGroup, words: int) -> np.ndarray:
        if seq_group not in self._masks:
            allowed = np.zeros(64 * words, bool)
            allowed[np.array(seq_group.request.sampling.allowed_token_ids)] = True
            self._masks[seq_group] = np.packbits(allowed, bitorder="little").view(np.int64)
        return self._masks[seq_group]
