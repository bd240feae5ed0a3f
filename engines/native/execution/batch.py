"""A batch as the ops see it: the rows of all sequences, packed one after another."""

from array import array
from dataclasses import dataclass

import torch
from msgspec import Struct
from torch import Tensor

from engines.native.lora.packing import PlacedAdapter
from engines.native.scheduling.state_slots import StateSlots


class Span(Struct, frozen=True):
    """One sequence's rows: a chunk of its prefill, or one decode token.

    In a batch, spans with the same adapter are adjacent.
    """

    start: int
    """The position of its first row."""
    count: int
    page_table: "array[int]"
    """With several groups of layers, it is laid out as `scheduling/page_groups.py` says."""
    adapter: PlacedAdapter | None
    long_rope: bool = False
    """True if the sequence is past LongRoPE's boundary."""
    state: StateSlots | None = None
    """Only a model with recurrent layers has this."""
    every_row: bool = True
    """If this is false, only the last row's hidden state is read, and the others may be wrong."""


@dataclass(frozen=True, slots=True)
class Inputs:
    """What a decoder is given for each row, on the device."""

    embedded: Tensor  # [rows, width], with each row's adapter applied
    token_ids: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows]
    long_rope: Tensor  # int64 [rows]: 1 where `Span.long_rope` is true

    @classmethod
    def zeros(cls, rows: int, embedding: Tensor) -> "Inputs":
        integers = embedding.new_zeros(3, rows, dtype=torch.int64)
        return cls(embedding.new_zeros(rows, embedding.shape[1]), *integers)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.embedded, self.token_ids, self.positions, self.long_rope

    def first_rows(self, rows: int) -> "Inputs":
        return Inputs(*(tensor[:rows] for tensor in self.tensors()))


class Segment(Struct, frozen=True):
    """Adjacent rows with the same adapter, as in SGMV."""

    adapter: PlacedAdapter | None
    start: int
    end: int


def segment_rows(counts: list[tuple[PlacedAdapter | None, int]]) -> list[Segment]:
    """Turn (adapter, number of rows) pairs into segments, joining neighbours with one adapter."""
    segments: list[Segment] = []
    row = 0
    for adapter, count in counts:
        if not count:
            continue
        start = row
        if segments and segments[-1].adapter is adapter:
            start = segments.pop().start
        row += count
        segments.append(Segment(adapter, start, row))
    return segments
