"""This module makes adapters wait in line for room in a cache tier.

When an adapter has waited for `PATIENCE` seconds, just enough others begin to *drain*: new requests
for them wait too. What still holds a draining adapter after a grace period is paused. Requests for
all other resident adapters never wait.
"""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from adapters.errors import AdapterError
from adapters.lru import Lru
from engines.trtllm.pausing import REVIEW_SECONDS, Pausable

PATIENCE = 1.0
"""An adapter waits this long before others drain for it, and stays this long before it drains."""


@dataclass(eq=False)
class _Adapter:
    key: str
    nbytes: int
    since: float
    """This is when the adapter was first blocked or, once it is resident, when it got its room."""
    holders: set[Pausable] = field(default_factory=set)
    waiters: dict[Pausable, asyncio.Future[None]] = field(default_factory=dict)
    draining_since: float | None = None


class WaitLine:
    """Every hold on the `Lru` must be taken and released through the line."""

    def __init__(
        self,
        budget: int,
        on_evict: Callable[[str], None],
        *,
        grace: float,
        remedy: str,
        max_entries: int | None = None,
    ) -> None:
        self.lru = Lru[_Adapter](budget, lambda key, _: on_evict(key), max_entries)
        self._grace = grace
        self._remedy = remedy
        self._line: OrderedDict[str, _Adapter] = OrderedDict()
        self._newcomers: set[Pausable] = set()
        self._draining: list[_Adapter] = []
        self._pins: Counter[tuple[str, int]] = Counter()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        """Return the number of adapters that requests are waiting for."""
        return len(self._line)

    async def acquire(self, key: str, nbytes: int, holder: Pausable, *, new: bool = True) -> None:
        """Hold the adapter once there is room for it. `new` is False for a paused holder."""
        if key not in self.lru:
            if reason := self._why_impossible(nbytes):
                raise AdapterError(reason)
        elif self.lru[key].draining_since is None or (key, nbytes) in self._pins:
            self._hold(key, holder)
            return
        wanted = self._line.setdefault(key, _Adapter(key, nbytes, time.monotonic()))
        wanted.waiters[holder] = admitted = asyncio.get_running_loop().create_future()
        if new:
            self._newcomers.add(holder)
        self._serve()
        try:
            await admitted
        except asyncio.CancelledError:
            self._give_up(wanted, holder)
            raise
        finally:
            self._newcomers.discard(holder)

    def release(self, key: str, holder: Pausable) -> None:
        """End a hold, if it has not ended yet."""
        if key in self.lru and holder in self.lru[key].holders:
            self.lru[key].holders.remove(holder)
            self._release(key)

    def pin(self, key: str, nbytes: int) -> None:
        """Pin an adapter, which the caller must already hold."""
        self.lru.hold(key)
        self._pins[key, nbytes] += 1
        self._serve()  # The pin may leave too little room for a waiting adapter ever to fit.

    def unpin(self, key: str, nbytes: int) -> None:
        self._pins -= Counter([(key, nbytes)])
        self._release(key)

    def _why_impossible(self, nbytes: int) -> str | None:
        room = self.lru.budget - sum(size for _, size in self._pins)
        if len(self._pins) == self.lru.max_entries:
            return (
                "Pinned adapters take every place. Raise --max-loras if it is set, or else "
                "--adapter-memory, or pin fewer."
            )
        if nbytes > room:
            return (
                f"The adapter takes {nbytes:,} bytes, and at most {room:,} can be freed for it. "
                f"{self._remedy}"
            )
        return None

    def _hold(self, key: str, holder: Pausable) -> None:
        self.lru.hold(key)
        self.lru[key].holders.add(holder)

    def _release(self, key: str) -> None:
        self.lru.release(key)
        if not self.lru.holds(key):
            self._serve()

    def _give_up(self, wanted: _Adapter, holder: Pausable) -> None:
        self.release(wanted.key, holder)  # It may have been admitted just before it was cancelled.
        del wanted.waiters[holder]
        if not wanted.waiters and self._line.get(wanted.key) is wanted:
            del self._line[wanted.key]
            self._serve()

    def _serve(self) -> None:
        """Admit adapters in order for as long as they fit, passing over those that drain."""
        while wanted := next((a for a in self._line.values() if a.key not in self.lru), None):
            if self.lru.make_room(wanted.nbytes):
                resident = _Adapter(wanted.key, wanted.nbytes, time.monotonic())
                self.lru.add(wanted.key, resident, wanted.nbytes)
                self._admit(wanted.key)
            elif reason := self._why_impossible(wanted.nbytes):
                self._refuse(wanted.key, reason)
            else:
                break
        if self._timer is None and (self._line or self._draining):
            self._timer = asyncio.get_running_loop().call_later(REVIEW_SECONDS, self._review)

    def _admit(self, key: str) -> None:
        for holder, admitted in self._line.pop(key).waiters.items():
            if not admitted.cancelled():
                self._hold(key, holder)
                admitted.set_result(None)

    def _refuse(self, key: str, reason: str) -> None:
        for admitted in self._line.pop(key).waiters.values():
            if not admitted.cancelled():
                admitted.set_exception(AdapterError(reason))

    def _review(self) -> None:
        """Choose the adapters that drain, and pause the holders of those whose grace has ended."""
        self._timer = None
        now, urgent = time.monotonic(), bool(self._newcomers)
        victims = self._victims(now, urgent=urgent)
        for spared in set(self._draining).difference(victims):
            spared.draining_since = None
            if spared.key in self._line and spared.key in self.lru:
                self._admit(spared.key)
        self._draining = victims
        for victim in victims:
            victim.draining_since = victim.draining_since or now
            if now - victim.draining_since >= self._grace:
                for holder in list(victim.holders):
                    holder.pause(urgent=urgent)
        self._serve()

    def _victims(self, now: float, *, urgent: bool) -> list[_Adapter]:
        """Return the adapters that must leave, so that those that have lost patience fit."""
        candidates = [
            adapter
            for adapter in (self.lru[key] for key in self.lru)
            if (adapter.key, adapter.nbytes) not in self._pins
            and (not adapter.holders or now - adapter.since >= PATIENCE)
        ]
        nbytes, entries = self._shortfall(now, candidates)
        if nbytes <= 0 and entries <= 0:
            return []

        def preference(adapter: _Adapter) -> tuple[float, ...]:
            cost = sum(holder.pause_cost(urgent=urgent) for holder in adapter.holders)
            busy, undisturbed = bool(adapter.holders), adapter.draining_since is None
            return busy, undisturbed, cost, len(adapter.holders), adapter.since

        # The candidates are spared one by one, the least preferred first, while the rest suffice.
        victims = []
        spare_bytes = sum(adapter.nbytes for adapter in candidates) - nbytes
        spare_entries = len(candidates) - entries
        for adapter in sorted(candidates, key=preference, reverse=True):
            if adapter.nbytes <= spare_bytes and spare_entries > 0:
                spare_bytes -= adapter.nbytes
                spare_entries -= 1
            else:
                victims.append(adapter)
        return victims

    def _shortfall(self, now: float, candidates: list[_Adapter]) -> tuple[int, int]:
        """Return the bytes and entries that the head of the line lacks.

        The head takes in as many adapters as have lost patience and `candidates` can make room for.
        """
        limit = self.lru.max_entries or len(self.lru) + len(self._line)
        nbytes, entries = self.lru.used - self.lru.budget, len(self.lru) - limit
        freeable = sum(adapter.nbytes for adapter in candidates)
        for wanted in (a for a in self._line.values() if a.key not in self.lru):
            too_much = nbytes + wanted.nbytes > freeable or entries + 1 > len(candidates)
            if too_much or now - wanted.since < PATIENCE:
                break
            nbytes, entries = nbytes + wanted.nbytes, entries + 1
        return nbytes, entries
