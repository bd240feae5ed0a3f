"""Reads of adapters from disk: a few at a time, each under a deadline."""

from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from adapters.errors import AdapterError, AdapterUnavailableError
from engines.native.scheduling.cached_adapter import AdapterStore, CachedAdapter, HostAdapter

READERS = 2
"""The most adapters that are being read or waiting for room. They are outside the budgets."""
SLOW_READ = 2.0
"""A read that has taken this many seconds may be hung, so it no longer counts as one of those."""
MAX_READS = 8
"""This bounds the reads under way, the slow ones included."""
MAX_HUNG_READS = 64
"""Each read that is past its deadline keeps a thread, so with this many no other is begun."""


@dataclass(frozen=True, slots=True)
class FinishedRead:
    entry: CachedAdapter
    seconds: float
    result: HostAdapter | AdapterError


class AdapterReads:
    def __init__(self, store: AdapterStore, timeout: float) -> None:
        self.line: OrderedDict[CachedAdapter, None] = OrderedDict()
        """The adapters whose read has not begun."""
        self.running: dict[CachedAdapter, tuple[Future[Any], float]] = {}
        """The reads under way, each with the time when it began."""
        self._store = store
        self._timeout = timeout
        self._hung: dict[str, Future[Any]] = {}

    def ask(self, entry: CachedAdapter) -> None:
        if entry not in self.running:
            self.line[entry] = None

    def start(self, now: float, waiting_for_room: int) -> list[FinishedRead]:
        """Begin as many reads as may run. Return those that are refused instead."""
        refused = []
        self._hung = {version: read for version, read in self._hung.items() if not read.done()}
        while self.line and len(self.running) < MAX_READS:
            recent = sum(now - began < SLOW_READ for _, began in self.running.values())
            if recent + waiting_for_room >= READERS:
                break
            entry, _ = self.line.popitem(last=False)
            if entry.ref.version in self._hung or len(self._hung) >= MAX_HUNG_READS:
                refused.append(FinishedRead(entry, 0.0, self._timed_out()))
            else:
                self.running[entry] = self._store.read(entry.ref, entry.spill), now
        return refused

    def collect(self, now: float) -> list[FinishedRead]:
        """Return the reads that have ended, and give up on those that are past the deadline."""
        finished = []
        for entry, (read, began) in list(self.running.items()):
            if read.done():
                error = read.exception()
                result = error if isinstance(error, AdapterError) else read.result()
            elif now - began >= self._timeout:
                self._hung[entry.ref.version], result = read, self._timed_out()
            else:
                continue
            del self.running[entry]
            finished.append(FinishedRead(entry, now - began, result))
        return finished

    def _timed_out(self) -> AdapterUnavailableError:
        return AdapterUnavailableError(
            f"The adapters' storage has left a read unanswered for {self._timeout:g} s. Retry "
            "later. If a read can really take that long, raise --adapter-read-timeout."
        )
