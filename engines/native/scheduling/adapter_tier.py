"""One tier of adapter memory: who uses it, who waits for room, and whose turn is over."""

from collections import OrderedDict
from collections.abc import Callable
from weakref import WeakKeyDictionary

from adapters.lru import Lru
from engines.native.scheduling.cached_adapter import CachedAdapter

PATIENCE = 2.0
"""An adapter waits this many seconds for a place to fall idle, before another is paused for it."""
SHORTEST_TURN = 1.0
"""An adapter that has entered the tier is not paused for this many seconds."""


class AdapterTier:
    def __init__(
        self,
        budget: int,
        max_entries: int | None,
        *,
        enter: Callable[[CachedAdapter], None],
        pause: Callable[[CachedAdapter], None],
        evict: Callable[[CachedAdapter], None],
    ) -> None:
        """The callbacks put an adapter's bytes here, stop its requests, and free its bytes."""
        self.lru = Lru[CachedAdapter](budget, lambda _, entry: evict(entry), max_entries)
        self.line: OrderedDict[CachedAdapter, None] = OrderedDict()
        """The adapters that wait for room. A paused one is here even before it is evicted."""
        self.in_use: dict[CachedAdapter, None] = {}
        """The adapters that cannot be evicted, beginning with the one that has been longest so."""
        self._enter = enter
        self._pause = pause
        self._entered: WeakKeyDictionary[CachedAdapter, float] = WeakKeyDictionary()

    def join(self, entry: CachedAdapter) -> None:
        """Use the adapter's place if it has one, whoever else waits. If not, wait for one."""
        if entry in self.in_use or entry in self.line:
            return
        if entry.ref.version in self.lru:
            self.in_use[entry] = None
            self.lru.hold(entry.ref.version)
        else:
            self.line[entry] = None

    def leave(self, entry: CachedAdapter) -> None:
        self.line.pop(entry, None)
        if entry in self.in_use:
            del self.in_use[entry]
            self.lru.release(entry.ref.version)

    def admit(self, now: float) -> list[CachedAdapter]:
        """Give places to those first in line, as far as there is room, and return them."""
        admitted = []
        while self.line:
            entry = next(iter(self.line))
            if entry.ref.version not in self.lru:
                if not self._make_room(entry, now):
                    break
                self.lru.add(entry.ref.version, entry, entry.nbytes)
                self._entered[entry] = now
                self._enter(entry)
            del self.line[entry]
            self.join(entry)
            admitted.append(entry)
        return admitted

    def _make_room(self, entry: CachedAdapter, now: float) -> bool:
        if self.lru.make_room(entry.nbytes):
            return True
        if now - entry.waiting_since < PATIENCE:
            return False
        for victim in self._choose_victims(entry.nbytes, now):
            self.leave(victim)
            self.line[victim] = None
            victim.waiting_since, victim.owed_token = now, bool(victim.requests)
            self._pause(victim)
        # This fails while the step in flight still uses a victim. The next step then succeeds.
        return self.lru.make_room(entry.nbytes)

    def _choose_victims(self, nbytes: int, now: float) -> list[CachedAdapter]:
        """Return adapters whose turn is over and whose room is all needed, or else none."""
        excess = sum(entry.nbytes for entry in self.in_use) + nbytes - self.lru.budget
        crowded = len(self.in_use) == self.lru.max_entries
        victims: list[CachedAdapter] = []
        for entry in self.in_use:
            if excess <= 0 and (victims or not crowded):
                break
            if now - self._entered[entry] >= SHORTEST_TURN and not (
                entry.pinned or entry.owed_token
            ):
                victims.append(entry)
                excess -= entry.nbytes
        if excess > 0:
            return []
        # The last victim may be so large that earlier ones can stay.
        for entry in victims[:-1]:
            if excess + entry.nbytes <= 0:
                victims.remove(entry)
                excess += entry.nbytes
        return victims
