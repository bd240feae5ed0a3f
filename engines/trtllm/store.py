"""This module models the executor's caches.

The executor has no call to load, pin, unload or list adapters, and dies if the adapters in use
overfill its host cache. So requests wait here until theirs fits the device tier. Its own eviction
order cannot be seen: what this reports as resident is an estimate.
"""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Literal

from adapters.identity import AdapterRef, Tier
from adapters.lru import Lru
from engines.protocol import CacheEvent, Listener, Resident
from engines.trtllm.capacity import Capacity
from engines.trtllm.copies import Copies
from engines.trtllm.executor import Lora
from engines.trtllm.ids import Ids
from engines.trtllm.normalise import Normalised
from engines.trtllm.pausing import Pausable
from engines.trtllm.wait_line import WaitLine

GRACE = 1.5
"""The requests of an adapter that drains from the device have this many seconds to end."""
_REMEDY = "Raise --adapter-memory, or pin fewer adapters."


class AdapterStore:
    """The tiers are keyed by content hash, so versions with equal weights share one entry."""

    def __init__(
        self,
        capacity: Capacity,
        folder: Path,
        listener: Listener,
        *,
        first_id: int,
        read_timeout: float,
    ) -> None:
        self._capacity = capacity
        self._folder = folder
        self._listener = listener
        self._ids = Ids(capacity, first_id)
        self._pinned: set[str] = set()
        self.copies = Copies(capacity, folder, read_timeout, listener, self._ids, self._forget)
        self.host: Lru[None] = Lru(capacity.host_bytes, lambda *_: self._note("eviction", "host"))
        self.device = WaitLine(
            capacity.device_bytes,
            lambda _: self._note("eviction", "device"),
            grace=GRACE,
            remedy=_REMEDY,
            max_entries=capacity.max_loras,
        )
        # Mixes pass this line first, so that a crowd of them leaves half of the device to others.
        self._mixes = WaitLine(
            max(capacity.device_bytes // 2, capacity.slot_bytes),
            lambda _: None,
            grace=GRACE,
            remedy=_REMEDY,
            max_entries=capacity.max_loras and max(capacity.max_loras // 2, 1),
        )

    @property
    def residents(self) -> dict[str, Resident]:
        return {
            version: Resident(name, tier, self._reserved(copy), copy.info, version in self._pinned)
            for version, (name, copy) in self.copies.versions.items()
            if (tier := self._tier(copy.key)) != "disk"
        }

    @property
    def waiting(self) -> int:
        """Return the number of adapters that wait for room on the device."""
        return self.device.waiting + self._mixes.waiting

    def tier_of(self, ref: AdapterRef) -> Tier:
        known = self.copies.versions.get(ref.version)
        return self._tier(known[1].key) if known else "disk"

    def count_arrival(self, source: Tier) -> None:
        self._note("hit" if source == "device" else "miss", "device")
        if source != "device":
            self._note("hit" if source == "host" else "miss", "host")

    @asynccontextmanager
    async def lease(
        self, copy: Normalised, holder: Pausable, *, new: bool = True
    ) -> AsyncIterator[Lora]:
        """Hold room in the executor for a copy that is in use. `new` is False after a pause."""
        key, nbytes = copy.key, self._reserved(copy)
        self._ids.check(copy)  # No other adapter should drain for one that will be refused.
        with ExitStack() as held:
            for line in (self._mixes, self.device) if copy.is_mix else (self.device,):
                await line.acquire(key, nbytes, holder, new=new)
                held.callback(line.release, key, holder)
            lora = Lora(self._ids.issue(copy), self._folder / key)
            if key not in self.host:
                # There is always room, because every entry held on the host is held on the device
                # too, and the device tier is no larger.
                self.host.make_room(nbytes)
                self.host.add(key, None, nbytes)
            self.host.hold(key)
            held.callback(self.host.release, key)
            yield lora

    def keep(self, version: str, *, pinned: bool) -> None:
        """Undo an unload, and pin the adapter if asked. The caller must hold a lease."""
        self.copies.keep(version)
        if pinned and version not in self._pinned:
            _, copy = self.copies.versions[version]
            self._pinned.add(version)
            self.copies.line.pin(copy.key, copy.nbytes)
            self.device.pin(copy.key, self._reserved(copy))
            self.host.hold(copy.key)

    def unload(self, version: str) -> None:
        if version in self._pinned:
            _, copy = self.copies.versions[version]
            self._pinned.remove(version)
            self.host.release(copy.key)
            self.device.unpin(copy.key, self._reserved(copy))
            self.copies.line.unpin(copy.key, copy.nbytes)
        self.copies.unload(version)

    def _forget(self, key: str) -> None:
        """Forget a copy that has been deleted. No request holds it in the other tiers."""
        for tier in (self.host, self.device.lru, self._mixes.lru):
            if key in tier:
                tier.remove(key)

    def _tier(self, key: str) -> Tier:
        if key not in self.host:
            return "disk"
        return "device" if key in self.device.lru else "host"

    def _reserved(self, copy: Normalised) -> int:
        return copy.rank * self._capacity.rank_bytes

    def _note(
        self, kind: Literal["hit", "miss", "eviction"], tier: Literal["device", "host"]
    ) -> None:
        self._listener(CacheEvent(kind, tier))
