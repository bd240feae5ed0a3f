"""The watcher polls the adapter folders, so that changes are noticed between requests.

Requests do not depend on it, because each one refreshes its own adapter. It keeps the listing, the
pins and the engine's memory up to date. It polls because NFS reports no remote changes.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable

from adapters.errors import AdapterUnavailableError
from adapters.sources.disk import SLOW_SECONDS
from adapters.sources.folders import AdapterFolders
from app.serving.entry import RegistryEntry
from app.serving.versions import Versions

WATCH_SECONDS = 1.0
SURVEY = 100
"""One round of the watcher, or one listing, reads at most this many folders that nobody needs."""
_LISTING_SECONDS = 2.0
"""A listing waits this long for the folders that changed, which lets new files settle."""

log = logging.getLogger("loraplex")


class Watcher:
    """It finds the names that need a refresh. It never waits long for any one folder."""

    def __init__(
        self,
        folders: AdapterFolders,
        versions: Versions,
        refresh: Callable[[str], Awaitable[object]],
    ) -> None:
        self._folders = folders
        self._versions = versions
        self._entries = versions.entries
        self._refresh = refresh
        self._refreshing: dict[str, asyncio.Task[None]] = {}
        self._next_catch_up = 0.0

    async def close(self) -> None:
        for task in self._refreshing.values():
            task.cancel()
        await asyncio.gather(*self._refreshing.values(), return_exceptions=True)

    async def watch(self) -> None:
        """Poll until cancelled. Urgent names are read in every round, and the others take turns."""
        queue: list[str] = []
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                await self.refresh_names()
                if not queue:
                    queue = [n for n, e in self._entries.items() if e.ref or e.error]
                # For these names, a change on disk must be noticed without a request.
                urgent = [
                    n for n, e in self._entries.items() if e.pinned or e.unloaded or e.copying
                ]
                self._start_refreshes(await self._changed_names(urgent + queue[-SURVEY:]))
                del queue[-SURVEY:]
            except AdapterUnavailableError as error:
                log.warning("Watching the adapter folders failed: %s", error)
            except Exception:
                log.exception("Watching the adapter folders failed, and will be tried again")

    async def catch_up(self) -> None:
        """Refresh the names whose folders have changed, for a client that lists them."""
        if (began := time.monotonic()) < self._next_catch_up:
            return
        await self.refresh_names()
        known = [n for n, e in self._entries.items() if e.info or e.error or e.unloaded]
        unseen = [n for n, e in self._entries.items() if not e.refreshed_at][:SURVEY]
        changed = await self._changed_names(known + unseen)
        # However often a client polls, this work takes at most a quarter of the time.
        if (spent := time.monotonic() - began) > 0.1:
            self._next_catch_up = began + 4 * spent
        if refreshes := self._start_refreshes(changed):
            await asyncio.wait(refreshes, timeout=_LISTING_SECONDS)

    async def refresh_names(self, patience: float | None = SLOW_SECONDS) -> None:
        """List the roots, add an entry for each new folder, and refresh those that are gone."""
        names = await self._folders.list_names(patience)
        for name in names - self._entries.keys():
            self._entries[name] = RegistryEntry()
        unlisted = self._entries.keys() - names - self._folders.named.keys()
        groups = self._folders.groups
        # A folder that holds only other folders has an entry only if a request was told so.
        for name in unlisted & groups:
            if self._entries[name].unwanted:
                self._versions.forget(name)
        if refreshes := self._start_refreshes(unlisted - groups):
            await asyncio.wait(refreshes, timeout=patience)

    def _start_refreshes(self, names: Iterable[str]) -> list[asyncio.Task[None]]:
        """Return a running refresh for each name. A name that has one gets no second."""
        tasks = []
        for name in names:
            if name not in self._refreshing:
                self._refreshing[name] = asyncio.create_task(self._refresh_once(name))
            tasks.append(self._refreshing[name])
        return tasks

    async def _refresh_once(self, name: str) -> None:
        try:
            await self._refresh(name)
        except AdapterUnavailableError:
            pass  # The registry has logged it, and the entry stays as it was.
        finally:
            del self._refreshing[name]

    async def _changed_names(self, names: list[str]) -> list[str]:
        known = {name: self._entries[name].ref for name in names if name in self._entries}
        return await self._folders.changed_names(known)
