"""A batch as the kernels read it: a few int32 tables, which go to the device in one copy."""

from array import array
from dataclasses import dataclass, field, fields
from operator import itemgetter

import numpy as np
from msgspec.structs import astuple

from engines.native.execution.batch import Span, segment_rows
from engines.native.execution.state_cache import BLOCK_TOKENS
from engines.native.lora.packing import ALIGN

RANK_STEP = 16
COLUMNS = 4
"""Kernels load this many int32 values at once, which is 16 bytes."""
COUNTED = {
    "tiles": COLUMNS,
    "items": COLUMNS,
    "attention": COLUMNS,
    "widened_attention": COLUMNS,
    "widened_pages": 1,
    "decodes": 2 * COLUMNS,
    "merges": COLUMNS,
    "states": 2 * COLUMNS,
    "blocks": COLUMNS,
    "positions": 1,
}
"""The kernels read how many entries these tables have. This gives the values in an entry."""

Tile = tuple[int, int, int, int]
"""Some rows of one sequence: (row, count, position, where its page table starts)."""


def cut_into_tiles(sequences: list[Tile], positions: int) -> list[Tile]:
    """The tiles with the most keys go first, so that a kernel does not end waiting for one."""
    tiles = []
    for sequence in sequences:
        row, count, start, pages = sequence
        if count <= positions:
            tiles.append(sequence)
            continue
        for offset in range(0, count, positions):
            tiles.append((row + offset, min(positions, count - offset), start + offset, pages))
    return sorted(tiles, key=itemgetter(2), reverse=True)


def _ints() -> "array[int]":
    return array("i")


@dataclass
class Tables:
    """Adapters are named by their offset in the arena, in units of `ALIGN`; 0 is the base model."""

    counts: "array[int]" = field(default_factory=_ints)
    """The number of entries in each table of `COUNTED`, each padded to 16 bytes."""
    tiles: "array[int]" = field(default_factory=_ints)
    """A tile is a few rows with one adapter: (row, count, adapter, first item)."""
    items: "array[int]" = field(default_factory=_ints)
    """An item is `RANK_STEP` ranks of a tile: (row, count, adapter, first rank)."""
    attention: "array[int]" = field(default_factory=_ints)
    """The tiles of prefill attention."""
    widened_attention: "array[int]" = field(default_factory=_ints)
    """More such tiles, which read a copy of `widened_pages`. Their last value indexes that."""
    widened_pages: "array[int]" = field(default_factory=_ints)
    """These index the pages of an FP8 cache that are widened once, for many tiles to read."""
    decodes: "array[int]" = field(default_factory=_ints)
    """The jobs of decode attention: a tile, then (first key, end of keys, place for sums, 0)."""
    merges: "array[int]" = field(default_factory=_ints)
    """The rows whose keys are split: (row, place of the first sums, stride, partitions)."""
    states: "array[int]" = field(default_factory=_ints)
    """A hybrid model's sequences: (row, count, position, first block), then their `StateSlots`."""
    blocks: "array[int]" = field(default_factory=_ints)
    """Their blocks of tokens: (index in `states`, first of its rows, tokens, 0).

    A block that begins with pending tokens has a negative first row.
    """
    positions: "array[int]" = field(default_factory=_ints)
    slots: "array[int]" = field(default_factory=_ints)
    """Each group's slot mapping: where in the KV cache each row's key and value go."""
    extras: "array[int]" = field(default_factory=_ints)
    """Each row's adapter if that has gains or biases, else 0."""
    pages: "array[int]" = field(default_factory=_ints)
    """The page tables of all sequences, one after another. An index covers all groups."""

    def add_adapters(self, spans: list[Span], tile_rows: int) -> None:
        for segment in segment_rows([(span.adapter, span.count) for span in spans]):
            placed = segment.adapter
            adapter, rank = (placed.offset // ALIGN, placed.packed.max_rank) if placed else (0, 0)
            extras = adapter if placed and placed.packed.has_extras else 0
            self.extras += array("i", [extras]) * (segment.end - segment.start)
            for row in range(segment.start, segment.end, tile_rows):
                count = min(tile_rows, segment.end - row)
                self.tiles.extend((row, count, adapter, len(self.items) // COLUMNS))
                for first_rank in range(0, rank, RANK_STEP):
                    self.items.extend((row, count, adapter, first_rank))

    def add_sequences(
        self, spans: list[Span], page_size: int, parts: tuple[int, ...], room: int
    ) -> list[Tile]:
        """Return one tile for all the rows of each span.

        `parts` is that of `KVLayout`, and each group's slots are padded to `room`.
        """
        tiles, first_pages = [], _ints()
        for span in spans:
            first_page = len(self.pages) // len(parts)
            tiles.append((len(self.positions), span.count, span.start, first_page))
            self.positions.extend(range(span.start, span.start + span.count))
            first_pages += array("i", [first_page]) * span.count
            self.pages += span.page_table
        pages = np.asarray(self.pages).reshape(-1, len(parts))
        pages *= np.array(parts, np.int32)  # This changes the table itself.
        indices, offsets = np.divmod(np.asarray(self.positions), page_size)
        slots = np.zeros((len(parts), room), np.int32)
        slots[:, : len(offsets)] = pages[indices + np.asarray(first_pages)].T * page_size + offsets
        self.slots.frombytes(slots.tobytes())
        return tiles

    def add_states(self, spans: list[Span], sequences: list[Tile]) -> None:
        """The sequences with the most rows go first, since each takes its blocks one by one."""
        pairs = sorted(zip(spans, sequences, strict=True), key=lambda pair: -pair[0].count)
        for index, (span, tile) in enumerate(pair for pair in pairs if pair[0].state):
            assert span.state
            self.states.extend((*tile[:3], len(self.blocks) // COLUMNS, *astuple(span.state)))
            for first in range(-(span.start % BLOCK_TOKENS), span.count, BLOCK_TOKENS):
                self.blocks.extend((index, first, min(span.count - first, BLOCK_TOKENS), 0))

    def flatten(self, room: dict[str, int]) -> "array[int]":
        """Join the tables, each padded to its room. The pages come last and need no padding."""
        for name, columns in COUNTED.items():
            self.counts.extend((len(getattr(self, name)) // columns, 0, 0, 0))
        flat = _ints()
        for name in (table.name for table in fields(self)):
            table = getattr(self, name)
            assert len(table) <= room[name], f"no room for the {name}"
            flat += table
            if table is not self.pages:
                flat.frombytes(bytes(4 * (room[name] - len(table))))
        return flat
