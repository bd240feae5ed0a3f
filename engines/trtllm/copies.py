"""This module is the disk tier: the folder of normalised copies that the executor reads.

Copies are named by content hash, so versions with equal weights share one. A copy is deleted when
the tier has evicted it and no request uses it any more.
"""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from adapters.errors import AdapterChangedError, AdapterError, AdapterUnavailableError
from adapters.identity import AdapterRef
from engines.protocol import AdapterRead, Listener
from engines.trtllm.capacity import Capacity
from engines.trtllm.ids import Ids
from engines.trtllm.normalise import Normalised, UnfitError, cannot_write
from engines.trtllm.pausing import Brief
from engines.trtllm.reads import Reads, delete, scratch_in
from engines.trtllm.wait_line import WaitLine

MAX_MIXES = 256
"""Nobody unloads a mix, so only this many are remembered. An older one is read again."""


class Use:
    """This is one request's use of a copy.

    A request that has begun cannot do without its copy, since the adapter's own files may have
    changed. So when the tier needs the room, the request goes on, with its copy outside the budget.
    """

    def __init__(self, copy: Normalised, line: WaitLine) -> None:
        self.copy = copy
        self.begun = False
        self._line = line

    def pause_cost(self, *, urgent: bool) -> float:
        return 0 if self.begun else 1

    def pause(self, *, urgent: bool) -> None:
        if self.begun:
            self._line.release(self.copy.key, self)


@dataclass(eq=False)
class _Loading:
    """This is a read that requests share. `holder` holds the new copy until they do."""

    task: asyncio.Task[Normalised]
    holder: Brief
    waiters: int = 0


class Copies:
    def __init__(
        self,
        capacity: Capacity,
        folder: Path,
        read_timeout: float,
        listener: Listener,
        ids: Ids,
        on_drop: Callable[[str], None],
    ) -> None:
        self._capacity = capacity
        self._folder = folder
        self._listener = listener
        self._ids = ids
        self._on_drop = on_drop
        self._reads = Reads(capacity, folder, read_timeout)
        self._loading: dict[str, _Loading] = {}
        self._users: Counter[str] = Counter()
        self._unloaded: set[str] = set()
        self._refusals: dict[str, str] = {}
        self._sharers: dict[str, set[str]] = {}
        self._mixes: OrderedDict[str, None] = OrderedDict()
        self.versions: dict[str, tuple[str, Normalised]] = {}
        """This gives the name and the copy of each version that has one."""
        self.line = WaitLine(
            capacity.folder_bytes,
            self._drop_if_unused,
            grace=0,
            remedy="Raise --engine-option loraplex.adapter_folder_bytes.",
        )

    @property
    def reading(self) -> int:
        return len(self._loading)

    @asynccontextmanager
    async def use(self, ref: AdapterRef) -> AsyncIterator[Use]:
        """Keep a copy of the adapter on disk, reading it first if there is none."""
        if ref.version in self._refusals:
            raise UnfitError(self._refusals[ref.version])
        self._users[ref.version] += 1
        try:
            async with self._loaded(ref) as copy:
                use = Use(copy, self.line)
                await self.line.acquire(copy.key, copy.nbytes, use)
            try:
                yield use
            finally:
                self.line.release(copy.key, use)
        finally:
            self._users[ref.version] -= 1
            self._tidy(ref.version)
            if ref.parts and ref.version in self.versions:
                self._remember_mix(ref.version)

    def keep(self, version: str) -> None:
        """Undo an unload."""
        self._unloaded.discard(version)

    def unload(self, version: str) -> None:
        self._unloaded.add(version)
        self._tidy(version)

    def _remember_mix(self, version: str) -> None:
        self._mixes[version] = None
        self._mixes.move_to_end(version)
        if len(self._mixes) > MAX_MIXES:
            self.unload(self._mixes.popitem(last=False)[0])

    @asynccontextmanager
    async def _loaded(self, ref: AdapterRef) -> AsyncIterator[Normalised]:
        version = ref.version
        if version in self.versions and version not in self._loading:
            yield self.versions[version][1]
            return
        if version not in self._loading:
            holder = Brief()
            self._loading[version] = _Loading(asyncio.create_task(self._load(ref, holder)), holder)
        loading = self._loading[version]
        loading.waiters += 1
        try:
            yield await asyncio.shield(loading.task)
        finally:
            loading.waiters -= 1
            if not loading.waiters:
                del self._loading[version]
                loading.task.cancel()
                if version in self.versions:
                    self.line.release(self.versions[version][1].key, loading.holder)

    async def _load(self, ref: AdapterRef, holder: Brief) -> Normalised:
        started = time.monotonic()
        async with AsyncExitStack() as reading:
            try:
                copy, scratch = await reading.enter_async_context(self._reads.read(ref))
                if ref.parts:
                    # Thus the allowance of mixes also bounds their share of the folder.
                    self._ids.issue(copy)
            except (AdapterChangedError, AdapterUnavailableError):
                raise  # An event with an error would be remembered against the adapter.
            except AdapterError as error:
                if isinstance(error, UnfitError) and not ref.parts:
                    self._refusals[ref.version] = str(error)
                seconds = time.monotonic() - started
                self._listener(AdapterRead(ref.version, seconds, error=str(error)))
                raise
            self._add(ref, copy, scratch)
            self._listener(AdapterRead(ref.version, time.monotonic() - started, copy.info))
            # The read keeps its turn meanwhile, which bounds the copies that wait for room.
            await self.line.acquire(copy.key, copy.nbytes, holder)
            return copy

    def _add(self, ref: AdapterRef, copy: Normalised, scratch: Path) -> None:
        """Give a whole copy its name, so that the executor never sees half of one."""
        if copy.key not in self._sharers:
            try:
                scratch.rename(self._folder / copy.key)
            except OSError as error:
                raise cannot_write(self._capacity, error) from error
        self._sharers.setdefault(copy.key, set()).add(ref.version)
        self.versions[ref.version] = ref.name, copy

    def _tidy(self, version: str) -> None:
        if self._users[version]:
            return
        del self._users[version]
        unloaded = version in self._unloaded
        if unloaded:
            self._unloaded.remove(version)
            self._refusals.pop(version, None)
        if version not in self.versions:
            return
        key = self.versions[version][1].key
        if unloaded:
            del self.versions[version]
            self._sharers[key].remove(version)
            if not self._sharers[key] and key in self.line.lru:
                self.line.lru.remove(key)
        if key not in self.line.lru:
            self._drop_if_unused(key)

    def _drop_if_unused(self, key: str) -> None:
        if any(self._users[version] for version in self._sharers.get(key, ())):
            return
        for version in self._sharers.pop(key, ()):
            del self.versions[version]
        self._on_drop(key)
        if (folder := self._folder / key).exists():
            delete(folder.rename(scratch_in(self._folder)))
