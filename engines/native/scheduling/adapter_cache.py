"""Tracks which adapters are in host memory and which on the device.

This is bookkeeping only; the `AdapterStore` owns the memory.

An adapter that has requests goes from disk to the host tier to the device tier, and is then
*ready*. At each stage it waits in a line, with its requests parked on it, so only the first of each
line costs a step anything. The host tier has a copy of all that the device has, so leaving the
device costs nothing.
"""

import itertools
from typing import Literal

from adapters.errors import AdapterChangedError, AdapterError, AdapterUnavailableError
from adapters.identity import AdapterRef
from engines.native.scheduling.adapter_reads import AdapterReads, FinishedRead
from engines.native.scheduling.adapter_tier import AdapterTier
from engines.native.scheduling.cached_adapter import AdapterStore, CachedAdapter, HostAdapter
from engines.protocol import AdapterRead, CacheEvent, Event, Limit, Resident

MAX_SPILLS = 32
"""This many adapters at most have a private copy on disk. Others are read from their folders."""


class AdapterCache:
    def __init__(
        self,
        store: AdapterStore,
        device_bytes: int,
        host_bytes: int,
        max_loras: int | None,
        read_timeout: float,
    ) -> None:
        self.device = AdapterTier(
            device_bytes, max_loras, enter=self._upload, pause=self._stop, evict=self._left_device
        )
        self.host = AdapterTier(
            host_bytes, None, enter=self._keep, pause=self._leave_device, evict=self._left_host
        )
        self.reads = AdapterReads(store, read_timeout)
        self.uploading: dict[CachedAdapter, None] = {}
        self.events: list[Event] = []
        self.changes: dict[str, Resident | None] = {}
        self.switched: dict[CachedAdapter, None] = {}
        """The adapters whose `ready` has changed. The caller resumes or pauses their requests."""
        self._store = store
        self._entries: dict[str, CachedAdapter] = {}
        self._just_read: dict[CachedAdapter, HostAdapter] = {}
        self._spilled: set[CachedAdapter] = set()
        # These are pinned or about to be, and no adapter is accepted that would need their room.
        self._pins: set[CachedAdapter] = set()
        self._refused_sizes: dict[str, int] = {}
        self._orders = itertools.count()

    @property
    def blocked(self) -> set[Limit]:
        """Return the limits that some adapter is waiting for."""
        limits: set[Limit] = set()
        if self.device.line or self.host.line:
            limits.add("adapter_memory")
        if self.uploading or self.reads.running:
            limits.add("adapter_loading")
        return limits

    def add_request(self, ref: AdapterRef, key: int, now: float) -> CachedAdapter:
        """Bring an adapter to the device for a request, until the caller calls `let_go`.

        This raises `AdapterError` if the adapter is known not to fit.
        """
        entry = self._open(ref, now)
        self.events.append(CacheEvent("hit" if entry.placed else "miss", "device"))
        if not entry.placed:
            self.events.append(CacheEvent("hit" if entry.weights else "miss", "host"))
        entry.requests[key] = None
        self._settle(entry)
        return entry

    def add_load(self, ref: AdapterRef, key: int, now: float, *, pinned: bool) -> CachedAdapter:
        """Do the same for a load command, which needs the device only if it pins the adapter."""
        entry = self._open(ref, now)
        entry.loads[key] = pinned
        self._settle(entry)
        return entry

    def let_go(self, entry: CachedAdapter, key: int) -> None:
        entry.requests.pop(key, None)
        entry.loads.pop(key, None)
        self._settle(entry)

    def advance(self, now: float) -> list[tuple[CachedAdapter, AdapterError]]:
        """Move adapters towards the device, and return those that have failed.

        The caller must refuse the requests and the loads of each failed adapter.
        """
        failures = self._accept(self.reads.collect(now))
        for entry in self.host.admit(now):
            self._settle(entry)
        failures += self._accept(self.reads.start(now, len(self._just_read)))
        for entry in self.device.admit(now):
            self._settle(entry)
        for entry in list(self.uploading):
            self._settle(entry)
        return failures

    def hold(self, entry: CachedAdapter) -> None:
        """Keep an adapter in both tiers for a step in flight, even if it is paused meanwhile."""
        self.host.lru.hold(entry.ref.version)
        self.device.lru.hold(entry.ref.version)

    def release(self, entry: CachedAdapter) -> None:
        self.device.lru.release(entry.ref.version)
        self.host.lru.release(entry.ref.version)
        if entry.retired:
            self._tidy(entry)

    def pin(self, entry: CachedAdapter) -> bool:
        """Keep an adapter on the device until it is retired. Return False to be called again.

        Adapters that will not fit beside it take no new requests, but finish those that they have.
        """
        if entry not in self._pins:
            self._check_size(entry.nbytes)
            self._pins.add(entry)
        others = (e for e in self._entries.values() if e.needs_host and e not in self._pins)
        if entry.ready and not entry.pinned and not any(self._misfit(e.nbytes) for e in others):
            entry.pinned = True
            self._changed(entry)
        return entry.pinned

    def retire(self, version: str) -> None:
        self._refused_sizes.pop(version, None)
        if entry := self._entries.get(version):
            entry.retired = True
            if entry.pinned:
                entry.pinned = False
                self._changed(entry)
            self._settle(entry)

    def _open(self, ref: AdapterRef, now: float) -> CachedAdapter:
        entry = self._entries.get(ref.version) or CachedAdapter(ref, next(self._orders))
        nbytes = entry.nbytes or self._refused_sizes.get(ref.version)
        if nbytes and entry not in self._pins:
            self._check_size(nbytes)
        self._entries[ref.version] = entry
        entry.retired = False
        if not entry.needs_host:
            entry.waiting_since = now
        return entry

    def _settle(self, entry: CachedAdapter) -> None:
        """Put an adapter in the lines that its users need it in, and take it out of the others."""
        if not entry.requests:
            entry.owed_token, entry.spill = False, None
            self._spilled.discard(entry)
        if not entry.pinned and not any(entry.loads.values()):
            self._pins.discard(entry)
        if not entry.needs_device:
            self._leave_device(entry)
        if not entry.needs_host:
            self.reads.line.pop(entry, None)
            self._just_read.pop(entry, None)
            self.host.leave(entry)
            return self._tidy(entry)
        if entry.weights is None and entry not in self._just_read:
            return self.reads.ask(entry)
        self.host.join(entry)
        if entry.needs_device and entry in self.host.in_use:
            self.device.join(entry)
        if entry in self.device.in_use and not entry.ready:
            self.uploading[entry] = None
            if self._store.is_ready(entry.placed):
                del self.uploading[entry]
                entry.ready = True
                self.switched[entry] = None

    def _accept(self, reads: list[FinishedRead]) -> list[tuple[CachedAdapter, AdapterError]]:
        failures = []
        for read in reads:
            entry, result = read.entry, read.result
            if isinstance(result, AdapterError):
                failures.append((entry, result))
                # The front end remembers a reported error against the version.
                if not isinstance(result, AdapterChangedError | AdapterUnavailableError):
                    self.events.append(
                        AdapterRead(entry.ref.version, read.seconds, None, str(result))
                    )
                self._tidy(entry)
            elif entry.known is None and (reason := self._misfit(result.nbytes)):
                # Clients invent mixes without end, and nobody retires them.
                if not entry.ref.parts:
                    self._refused_sizes[entry.ref.version] = result.nbytes
                failures.append((entry, AdapterError(reason)))
                self._tidy(entry)
            else:
                entry.known, entry.nbytes = result.info, result.nbytes
                self._just_read[entry] = result
                self.events.append(AdapterRead(entry.ref.version, read.seconds, result.info))
                self._settle(entry)
        return failures

    def _check_size(self, nbytes: int) -> None:
        if reason := self._misfit(nbytes):
            raise AdapterError(reason)

    def _misfit(self, nbytes: int) -> str | None:
        """Return why no amount of waiting would make room for this many bytes, if that is so."""
        pinned = sum(entry.nbytes for entry in self._pins)
        for tier, flag in ((self.device, "--adapter-memory"), (self.host, "--adapter-host-memory")):
            if nbytes + pinned > (budget := tier.lru.budget):
                taken = f", of which pinned adapters take {pinned:,}" if pinned else ""
                return (
                    f"The adapter needs {nbytes:,} bytes, but {flag} is {budget:,}{taken}. "
                    f"Raise {flag}."
                )
        if len(self._pins) == self.device.lru.max_entries:
            return "Pinned adapters take every place on the device. Raise --max-loras."
        return None

    def _tidy(self, entry: CachedAdapter) -> None:
        """Forget an adapter that nobody wants, if it is retired or is not in memory."""
        version = entry.ref.version
        if entry.needs_host or entry in self.reads.running:
            return
        if entry.weights and entry.retired and not self.host.lru.holds(version):
            self._drop(self.host.lru.remove(version))
        if entry.weights is None:
            self._entries.pop(version, None)

    def _keep(self, entry: CachedAdapter) -> None:
        entry.weights = self._just_read.pop(entry)
        self._changed(entry)

    def _upload(self, entry: CachedAdapter) -> None:
        self._clear_the_way(entry)
        entry.placed = self._store.place(entry.weights)
        self._changed(entry)

    def _clear_the_way(self, entry: CachedAdapter) -> None:
        """Evict the idle adapters that keep the device's free bytes apart."""
        lru = self.device.lru
        idle = (lru[version].placed for version in lru if not lru.holds(version))
        # The new adapter is already listed, and has no place yet.
        if victims := self._store.in_the_way(entry.weights, filter(None, idle)):
            for version in [version for version in lru if lru[version].placed in victims]:
                self._left_device(lru.remove(version))

    def _stop(self, entry: CachedAdapter) -> None:
        self.uploading.pop(entry, None)
        if entry.ready:
            entry.ready = False
            self.switched[entry] = None

    def _leave_device(self, entry: CachedAdapter) -> None:
        self.device.leave(entry)
        self._stop(entry)

    def _left_device(self, entry: CachedAdapter) -> None:
        self.events.append(CacheEvent("eviction", "device"))
        self._unplace(entry)

    def _left_host(self, entry: CachedAdapter) -> None:
        if entry.placed:
            self.events.append(CacheEvent("eviction", "device"))
        self.events.append(CacheEvent("eviction", "host"))
        # Its folder may change while its requests are paused, and they need this very version.
        if entry.requests and entry not in self._spilled and len(self._spilled) < MAX_SPILLS:
            entry.spill = self._store.spill(entry.weights)
            self._spilled.add(entry)
        self._drop(entry)
        self.host.leave(entry)
        self._settle(entry)

    def _drop(self, entry: CachedAdapter) -> None:
        if entry.placed:
            self._unplace(self.device.lru.remove(entry.ref.version))
        entry.weights = None
        self._changed(entry)

    def _unplace(self, entry: CachedAdapter) -> None:
        self._store.free(entry.placed)
        entry.placed = None
        self._changed(entry)

    def _changed(self, entry: CachedAdapter) -> None:
        resident = None
        if entry.weights:
            tier: Literal["device", "host"] = "device" if entry.placed else "host"
            resident = Resident(entry.ref.name, tier, entry.nbytes, entry.info, entry.pinned)
        self.changes[entry.ref.version] = resident
