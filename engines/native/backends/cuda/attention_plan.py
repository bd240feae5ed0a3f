"""Plans a batch's attention: which kernel gets each row, and whose keys are split between programs.

Keys are split only at the ends of partitions. Those lie at fixed positions, and further apart as a
context grows, so that short and long contexts both have a useful number.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter

from engines.native.backends.tables import Tables, Tile, cut_into_tiles

SHORTEST = 256
DOUBLINGS = 3
LONGEST = SHORTEST << DOUBLINGS
_WIDEN_TILES = 3
"""Widening FP8 keys beforehand pays if more tiles than this would each have to widen them."""
_WHOLE = -1
"""A job with this place has all its tile's keys, and writes the result itself."""


def partition_end(position: int) -> int:
    """A partition is a quarter of the next power of 2, within the bounds above."""
    size = min(max(2 ** position.bit_length() // 4, SHORTEST), LONGEST)
    return (position // size + 1) * size


def partitions_of(keys: int) -> list[tuple[int, int]]:
    bounds = [0]
    while bounds[-1] < keys:
        bounds.append(min(partition_end(bounds[-1]), keys))
    return list(pairwise(bounds))


@dataclass(frozen=True)
class AttentionPlan:
    decode_positions: int
    """A decode tile holds at most this many positions."""
    prefill_positions: int
    """This is 0 in a bucket so small that the decode kernel does its prefills too."""
    parallel_jobs: int
    """The device runs this many decode jobs at once."""
    places: int
    """There is room for the sums of this many rows' partitions."""
    page_size: int
    widened_pages: int
    """There is room to widen this many pages. It is 0 unless the cache holds FP8."""

    def fill(self, tables: Tables, sequences: list[Tile]) -> None:
        """`sequences` has one tile for all the rows of each sequence."""
        decodes = sequences
        if self.prefill_positions:
            decodes = [one for one in sequences if one[1] <= self.decode_positions]
            prefills = [one for one in sequences if one[1] > self.decode_positions]
            self._fill_prefills(tables, prefills)
        self._fill_decodes(tables, decodes)

    def _fill_prefills(self, tables: Tables, sequences: list[Tile]) -> None:
        in_place, widened = [], []
        for row, count, start, first_page in sequences:
            pages, used = math.ceil((start + count) / self.page_size), len(tables.widened_pages)
            worthwhile = count > _WIDEN_TILES * self.prefill_positions
            if worthwhile and used + pages <= self.widened_pages:
                widened.append((row, count, start, used))
                tables.widened_pages.extend(range(first_page, first_page + pages))
            else:
                in_place.append((row, count, start, first_page))
        for table, own in (tables.attention, in_place), (tables.widened_attention, widened):
            for tile in cut_into_tiles(own, self.prefill_positions):
                table.extend(tile)

    def _fill_decodes(self, tables: Tables, sequences: list[Tile]) -> None:
        tiles = cut_into_tiles(sequences, self.decode_positions)
        # A tile is split if it would keep a program busy for twice as long as the average one.
        most = max(2 * sum(map(itemgetter(2), tiles)) // self.parallel_jobs, SHORTEST)
        jobs, place = [], 0
        for tile in tiles:
            row, count, start, _ = tile
            partitions = partitions_of(start + count) if start + count > most else []
            if not partitions or place + count * len(partitions) > self.places:
                jobs.append((*tile, 0, start + count, _WHOLE, 0))
                continue
            for offset in range(count):
                tables.merges.extend((row + offset, place + offset, count, len(partitions)))
            for low, high in partitions:
                jobs.append((*tile, low, high, place, 0))
                place += count
        if place:
            jobs.sort(key=lambda job: job[4] - job[5])  # The jobs with the most keys go first.
        for job in jobs:
            tables.decodes.extend(job)
