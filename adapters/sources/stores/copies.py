"""This module keeps the local copies of stored adapters within their size limit."""

import asyncio
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources.disk import Disk
from adapters.sources.faults import is_file, unavailable
from adapters.sources.files import COPY_PREFIX
from adapters.sources.stores.catalog import Catalog
from adapters.sources.stores.download import download
from adapters.sources.stores.scratch import Scratch
from adapters.sources.stores.stored import StoredAdapter

FLAG = "--adapter-disk-cache"
GRACE_SECONDS = 1.0
"""A copy stays for this long after a request named it, so the request can read its templates."""
_DOWNLOADS = 8


class CopyUsers(Protocol):
    """This is what the server knows about the use of the copies, by their paths."""

    def paths_in_use(self) -> Set[str]:
        """Return the folders of the versions that are pinned or have running requests."""

    def paths_in_memory(self) -> Set[str]: ...

    def release(self, path: str) -> None:
        """Stop relying on this folder, which is about to be deleted."""


class Unused:
    """These are the users of the copies where there is no engine: there are none."""

    def paths_in_use(self) -> Set[str]:
        return set()

    def paths_in_memory(self) -> Set[str]:
        return set()

    def release(self, path: str) -> None:
        pass


@dataclass
class _Copy:
    size: int
    used_at: float


class LocalCopies:
    def __init__(self, limit: int, disk: Disk, users: CopyUsers) -> None:
        self._limit = limit
        self._disk = disk
        self._users = users
        self._scratch = Scratch()
        # A copy counts from the start of its download, under its folder's path.
        self._copies: dict[str, _Copy] = {}
        self._fetches: dict[str, asyncio.Task[None]] = {}
        self._holders: Counter[str] = Counter()
        self._making_room = asyncio.Lock()
        self._downloads = asyncio.Semaphore(_DOWNLOADS)

    async def close(self) -> None:
        for fetch in self._fetches.values():
            fetch.cancel()
        await asyncio.gather(*self._fetches.values(), return_exceptions=True)
        with suppress(AdapterUnavailableError):
            await self._disk.look(self._scratch.path, self._scratch.remove)

    def path_of(self, adapter: StoredAdapter) -> str:
        return f"{self._scratch.path}/{COPY_PREFIX}{adapter.fingerprint}"

    def touch(self, adapter: StoredAdapter) -> None:
        if copy := self._copies.get(self.path_of(adapter)):
            copy.used_at = time.monotonic()

    @asynccontextmanager
    async def holding(self, catalog: Catalog, adapter: StoredAdapter) -> AsyncIterator[None]:
        """Keep a copy of this version during the block. A download outlasts a caller who leaves."""
        if adapter.size > self._limit:
            raise AdapterError(
                f"Its files take {adapter.size:,} bytes, and {FLAG} is {self._limit:,}. Raise it."
            )
        path = self.path_of(adapter)
        self._holders[path] += 1
        try:
            if path not in self._fetches:
                self._fetches[path] = asyncio.create_task(self._fetch(catalog, adapter, path))
                self._fetches[path].add_done_callback(_drop_error)
            async with self._disk.deadline():
                await asyncio.shield(self._fetches[path])
            yield
        finally:
            self._holders -= Counter([path])
            self.touch(adapter)

    async def _fetch(self, catalog: Catalog, adapter: StoredAdapter, path: str) -> None:
        try:
            if path in self._copies:
                if await self._disk.look(path, partial(_is_whole, adapter, Path(path))):
                    return
                await self._delete(path)  # A cleaner of temporary files has been at it.
            async with self._downloads:
                await self._reserve(path, adapter.size)
                try:
                    await download(catalog, adapter, Path(path), self._disk)
                except BaseException:
                    del self._copies[path]
                    raise
        except OSError as error:
            remedy = f" If it recurs, lower {FLAG}, or set TMPDIR to a disk with more room."
            raise unavailable(f"writing its copy failed: {error.strerror}", remedy) from None
        finally:
            del self._fetches[path]

    async def _reserve(self, path: str, size: int) -> None:
        """Make room for a copy. If all the others are in use, wait for their requests to end."""
        give_up_at = time.monotonic() + self._disk.timeout / 2
        async with self._making_room:
            await self._disk.look(self._scratch.path, self._scratch.create)
            while (lacking := self._size() + size - self._limit) > 0:
                idle = self._idle_paths()
                if sum(self._copies[other].size for other in idle) >= lacking:
                    await self._delete(idle[0])
                elif time.monotonic() < give_up_at:
                    await asyncio.sleep(0.1)
                else:
                    remedy = f" If it recurs, raise {FLAG}."
                    raise unavailable("adapters in use fill the room for local copies", remedy)
            self._copies[path] = _Copy(size, time.monotonic())

    def _size(self) -> int:
        return sum(copy.size for copy in self._copies.values())

    def _idle_paths(self) -> list[str]:
        """Return the copies that may go: the least recently used first, those in memory last."""
        busy = {*self._users.paths_in_use(), *self._holders, *self._fetches}
        since = time.monotonic() - GRACE_SECONDS
        idle = [p for p, copy in self._copies.items() if p not in busy and copy.used_at <= since]
        in_memory = self._users.paths_in_memory()
        return sorted(idle, key=lambda path: (path in in_memory, self._copies[path].used_at))

    async def _delete(self, path: str) -> None:
        self._users.release(path)
        del self._copies[path]
        await self._disk.look(Path(path), partial(shutil.rmtree, path, ignore_errors=True))


def _is_whole(adapter: StoredAdapter, folder: Path) -> bool:
    return all(is_file(folder / file) for file in adapter.files)


def _drop_error(fetch: asyncio.Task[None]) -> None:
    """Keep asyncio from logging the error of a download that nobody waits for any more."""
    if not fetch.cancelled():
        fetch.exception()
