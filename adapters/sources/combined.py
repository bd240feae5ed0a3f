"""This module looks a name up in all the sources: the folders, the stores and the given names."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.identity import AdapterRef
from adapters.sources.folders import AdapterFolders, conflict_of
from adapters.sources.state import FolderState, Place
from adapters.sources.stores.source import AdapterStores
from adapters.sources.stores.stored import StoredAdapter, is_stored_name

_BATCH = 200
"""Other tasks get a turn after this many names."""


class AdapterSources:
    def __init__(self, folders: AdapterFolders, stores: AdapterStores) -> None:
        self.named: dict[str, Place] = {}
        """These places were given a name. Each overrides whatever else has that name."""
        self._folders = folders
        self._stores = stores

    async def open(self) -> None:
        """Raise an `AdapterError` that names the flag if a source cannot be used."""
        await self._folders.check_roots()
        await self._stores.open()

    async def aclose(self) -> None:
        await self._stores.close()
        self._folders.close()

    async def list_names(self, patience: float | None) -> set[str]:
        """Return the names in all sources. Only with unending patience is a store waited for."""
        stored = await self._stores.list_names(wait=patience is None)
        return stored | await self._folders.list_names(patience)

    @property
    def groups(self) -> set[str]:
        return self._folders.groups

    async def state(
        self, name: str, place: Place | None = None, *, ask_stores: bool = False
    ) -> FolderState:
        """Return what a name stands for now, even if a copy is half done.

        Without `ask_stores`, the stores' last listings answer for them.
        """
        place = place or self.named.get(name)
        if isinstance(place, Path):
            return await self._folders.state(name, place)
        local = FolderState() if place else await self._folders.state(name)
        # A folder without files may only be the parent of others.
        found = [local] if local.changed_at else []
        if local.conflict or not (place or is_stored_name(name)):
            return local
        if ask_stores and (local == FolderState() or self._stores.states(name, place)):
            await self._stores.look_up(place or name)
        found += self._stores.states(name, place)
        if len(found) > 1:
            return conflict_of([seen.place for seen in found if seen.place])
        return found[0] if found else local

    async def settled_state(self, name: str, place: Place | None = None) -> FolderState:
        """Return the state once the files stop changing, or with `copying` set if they go on."""
        place = place or self.named.get(name)
        if isinstance(place, Path):
            return await self._folders.settled_state(name, place)
        if not place and not self._stores.states(name):
            return await self._folders.settled_state(name)
        await self._stores.settle(place or name)
        return await self.state(name, place)

    async def changed_names(self, known: Mapping[str, AdapterRef | None]) -> list[str]:
        """Return the names that no longer stand for the version given. No store is asked."""
        changed, local, folders = [], {}, {}
        for count, (name, ref) in enumerate(known.items(), 1):
            if count % _BATCH == 0:
                await asyncio.sleep(0)
            place = self.named.get(name)
            if isinstance(place, Path):
                local[name], folders[name] = ref, place
            elif (stored := self._stores.states(name, place)) or place:
                if [seen.ref for seen in stored] != ([ref] if ref else []):
                    changed.append(name)
            else:
                local[name] = ref
        return changed + await self._folders.changed_names(local, folders)

    async def confine(self, path: str) -> Place:
        """Return the place that a client's `path` names, which must lie in one of the sources."""
        try:
            return await self._folders.confine(path)
        except AdapterUnavailableError:
            raise
        except AdapterError:
            in_store = path.removesuffix("/")
            await self._stores.look_up(in_store)
            places = {seen.place for seen in self._stores.states(in_store, in_store) if seen.place}
            if len(places) != 1:
                raise
            return places.pop()

    def holding(self, stored: StoredAdapter | None) -> AbstractAsyncContextManager[None]:
        """Have a version's files on the disk during the block. A folder's are there anyway."""
        return self._stores.holding(stored) if stored else nullcontext()

    def touch(self, stored: StoredAdapter) -> None:
        """Note a use of this version, so that its local copy is among the last to go."""
        self._stores.copies.touch(stored)
