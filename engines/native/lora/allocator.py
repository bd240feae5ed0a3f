"""Decides where in the arena each adapter lies. This is bookkeeping only, and needs no torch.

Adapters of mixed sizes leave gaps that are too small for the next one. The allocator then joins a
few neighbouring gaps, by sliding the adapters between them. If no gaps lie close enough together,
it names idle adapters whose eviction would bring that about.
"""

from collections.abc import Hashable, Iterable
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

MOVE_LIMIT = 1
"""Idle adapters are evicted rather than move more than this many times the new adapter's size."""


class Extent(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Move(NamedTuple, Generic[K]):
    """An adapter slides down from `source` to `target`. The two ranges may overlap."""

    key: K
    source: int
    target: int
    size: int


class _Window(NamedTuple):
    """A run of neighbouring gaps, and the total size of the adapters between them."""

    moved: int
    size: int
    start: int
    end: int


class Allocator(Generic[K]):
    """Hands out ranges from `start` to `end`. Any adapters whose sizes add up to that will fit."""

    def __init__(self, start: int, end: int) -> None:
        self.extents: dict[K, Extent] = {}
        self._bounds = Extent(start, end)

    def in_the_way(self, size: int, idle: Iterable[K]) -> list[K]:
        """Return the adapters to free before `allocate`, so that it moves little.

        `idle` lists those that may be freed, starting with the least recently used. The search
        takes in more and more of them, until they and the gaps form a window within `MOVE_LIMIT`.
        If adapters in use rule that out, it settles for the cheapest window.
        """
        gaps, remaining = self._gaps(), iter(idle)
        candidates: list[K] = []
        while True:
            window = _cheapest_window(sorted(gaps + [self.extents[k] for k in candidates]), size)
            if window.moved <= MOVE_LIMIT * size:
                break
            more = list(islice(remaining, 1 + len(candidates) // 2))
            if not more:
                break
            candidates += more
        return [key for key in candidates if window.start <= self.extents[key].start < window.end]

    def allocate(self, key: K, size: int) -> list[Move[K]]:
        """Give `key` a range, and return the moves that clear it, to be made in that order."""
        window = _cheapest_window(self._gaps(), size)
        moves, target = [], window.start
        inside = [k for k, (start, _) in self.extents.items() if window.start < start < window.end]
        for neighbour in sorted(inside, key=self.extents.__getitem__):
            old = self.extents[neighbour]
            moves.append(Move(neighbour, old.start, target, old.size))
            self.extents[neighbour] = Extent(target, target + old.size)
            target += old.size
        self.extents[key] = Extent(target, target + size)
        return moves

    def free(self, key: K) -> None:
        del self.extents[key]

    def _gaps(self) -> list[Extent]:
        gaps, position = [], self._bounds.start
        for start, end in sorted(self.extents.values()):
            if start > position:
                gaps.append(Extent(position, start))
            position = end
        if position < self._bounds.end:
            gaps.append(Extent(position, self._bounds.end))
        return gaps


def _cheapest_window(gaps: list[Extent], size: int) -> _Window:
    """Find the run of sorted `gaps` that adds up to `size` with the least between them.

    Of equally cheap runs the smallest wins, so among single gaps this is best fit.
    """
    windows, first, free = [], 0, 0
    for gap in gaps:
        free += gap.size
        while free - gaps[first].size >= size:
            free -= gaps[first].size
            first += 1
        if free >= size:
            start = gaps[first].start
            windows.append(_Window(gap.end - start - free, free, start, gap.end))
    assert windows, "the cache makes room before it places an adapter"
    return min(windows)
