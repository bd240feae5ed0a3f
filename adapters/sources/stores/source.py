"""This module gives the adapters of all the stores the same states that folders have.

A version is known from the listing alone. Its files are downloaded when a request needs them.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial

from adapters.sources.disk import Disk
from adapters.sources.files import copy_ref
from adapters.sources.state import FolderState
from adapters.sources.stores.catalog import Catalog
from adapters.sources.stores.client import StoreClient
from adapters.sources.stores.copies import LocalCopies
from adapters.sources.stores.stored import StoredAdapter, is_stored_name

Location = tuple[Catalog, str]
"""This is a store, and a folder's path below its URL."""


class AdapterStores:
    def __init__(self, urls: Sequence[str], disk: Disk, copies: LocalCopies) -> None:
        self.copies = copies
        self._urls = list(dict.fromkeys(urls))
        self._disk = disk
        self._catalogs: dict[str, Catalog] = {}

    async def open(self) -> None:
        """Raise an `AdapterError` that names the flag if a store cannot be listed."""
        for url in self._urls:
            client = await self._disk.look(url, partial(StoreClient, url))
            self._catalogs[url] = Catalog(client, self._disk.faults)
            await self._catalogs[url].check()

    async def close(self) -> None:
        for catalog in self._catalogs.values():
            catalog.close()
        if self._catalogs:
            await self.copies.close()

    async def list_names(self, *, wait: bool) -> set[str]:
        """Return the names that were last listed, and start the listings that are due."""
        updates = [catalog.start_update() for catalog in self._catalogs.values()]
        if wait:
            await asyncio.gather(*updates)
        return set().union(*(catalog.sightings for catalog in self._catalogs.values()))

    def candidates(self, name: str) -> list[Location]:
        """Return where a name may lie. That is a folder's path, or its whole URL."""
        paths = [(one, name.removeprefix(f"{url}/")) for url, one in self._catalogs.items()]
        return [(catalog, folder) for catalog, folder in paths if is_stored_name(folder)]

    def known(self, name: str) -> list[Location]:
        return [(one, folder) for one, folder in self.candidates(name) if folder in one.sightings]

    async def look_up(self, name: str) -> None:
        """Ask the stores that list a name, or all of them. One that is down hides no other's."""
        asked = self.known(name) or self.candidates(name)
        looks = [catalog.look_up(folder) for catalog, folder in asked]
        outcomes = await asyncio.gather(*looks, return_exceptions=True)
        for location, outcome in zip(asked, outcomes, strict=True):
            found = self.known(name)
            if outcome and (location in found or not found):
                raise outcome

    async def settle(self, name: str) -> None:
        for catalog, folder in self.known(name):
            await catalog.settle(folder)

    def states(self, name: str, url: str | None = None) -> list[FolderState]:
        """Return what each store was last seen to hold for a name, or for the URL given to it."""
        if not (self._catalogs and (url or is_stored_name(name))):
            return []
        sightings = [catalog.sightings[folder] for catalog, folder in self.known(url or name)]
        # Stores may overlap, and then list one folder twice.
        return [
            FolderState(
                copy_ref(name, self.copies.path_of(seen.adapter)),
                copying=not seen.settled,
                stored=seen.adapter,
            )
            for seen in {seen.adapter.url: seen for seen in sightings}.values()
        ]

    def holding(self, adapter: StoredAdapter) -> AbstractAsyncContextManager[None]:
        return self.copies.holding(self._catalogs[adapter.store], adapter)
