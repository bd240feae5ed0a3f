"""The survey has the registry look into folders that no request has named, for the dashboard.

The registry by itself validates a folder on first use, so a broken one would not show until then.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from adapters.errors import AdapterUnavailableError
from app.serving.entry import RegistryEntry
from app.serving.registry import Registry
from app.serving.watcher import SURVEY, WATCH_SECONDS

PATIENCE_SECONDS = 1.0
"""The page must answer even if the disk hangs, so it waits only this long for the first listing."""


class Survey:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._entries: Mapping[str, RegistryEntry] | None = None
        self._listing: asyncio.Task[None] | None = None
        self._checks: dict[str, asyncio.Task[None]] = {}
        self._next_round = 0.0

    @property
    def listed(self) -> bool:
        """Return whether the disk has answered the first listing."""
        return self._entries is not None

    async def entries(self) -> Mapping[str, RegistryEntry]:
        """Return the registry's own mapping, which its watcher keeps up to date.

        Only the first call reads the disk. The mapping is empty until the disk has answered.
        """
        if not self.listed:
            if self._listing is None or self._listing.done():
                self._listing = asyncio.create_task(self._list())
            await asyncio.wait([self._listing], timeout=PATIENCE_SECONDS)
        return self._entries or {}

    def check(self, shown: list[str], unchecked: list[str]) -> None:
        """Start to refresh the shown names, and a few that are taken off the end of `unchecked`."""
        now = time.monotonic()
        if now < self._next_round or len(self._checks) >= SURVEY:
            return
        self._next_round = now + WATCH_SECONDS
        for name in shown + unchecked[-SURVEY:]:
            if name not in self._checks:
                self._checks[name] = asyncio.create_task(self._check(name))
        del unchecked[-SURVEY:]

    async def _list(self) -> None:
        with suppress(AdapterUnavailableError):
            self._entries = await self._registry.refresh_all()

    async def _check(self, name: str) -> None:
        try:
            with suppress(AdapterUnavailableError):
                await self._registry.refresh(name)
        finally:
            del self._checks[name]
