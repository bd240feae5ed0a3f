"""This module brings one name's entry up to date with its source.

To refresh a name is to read its folder's state. To validate a version is to check its files without
loading the weights.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from adapters.errors import AdapterChangedError, AdapterError, AdapterUnavailableError
from adapters.identity import AdapterRef
from adapters.sources.combined import AdapterSources
from adapters.sources.disk import Disk
from adapters.sources.state import FolderState
from adapters.sources.stores.stored import StoredAdapter
from adapters.tokens import AddedTokens
from app.serving.entry import EntryState, RegistryEntry
from app.serving.file_checks import FileChecks
from app.serving.names import name_problem
from app.serving.versions import Versions


class Refresher:
    def __init__(
        self,
        sources: AdapterSources,
        disk: Disk,
        versions: Versions,
        checks: FileChecks,
        move_pin: Callable[[AdapterRef], None],
    ) -> None:
        """`move_pin` is called with each new version of a pinned name."""
        self._sources = sources
        self._disk = disk
        self._versions = versions
        self._entries = versions.entries
        self._checks = checks
        self._move_pin = move_pin

    async def refresh(self, name: str, *, validate: bool = False) -> RegistryEntry | None:
        """Return the name's entry, or None if it has no folder.

        Only with `validate` is an object store asked about the name, and the adapter downloaded.
        """
        with self.logging_faults(name):
            # The deadline covers the wait for the entry's lock too.
            async with self._disk.deadline():
                while True:
                    # A download finds out when the store has a newer version than it was told.
                    with suppress(AdapterChangedError):
                        return await self._refresh(name, validate)

    async def check_files(self, ref: AdapterRef, *, thorough: bool) -> AddedTokens | None:
        """Do `FileChecks.run` in a thread."""
        return await self._disk.look(ref, partial(self._checks.run, ref, thorough=thorough))

    def adopt(self, name: str, entry: RegistryEntry, seen: FolderState, state: EntryState) -> None:
        self._versions.adopt(entry, seen, state)
        # A pinned entry outlasts its folder, so the pin survives `rm -r` followed by a new copy.
        if seen == FolderState() and not entry.pinned and name not in self._sources.named:
            self._entries.pop(name, None)

    @contextmanager
    def logging_faults(self, name: str) -> Iterator[None]:
        try:
            yield
        except AdapterUnavailableError as error:
            self._disk.faults.note(name, error)
            raise

    async def _refresh(self, name: str, validate: bool) -> RegistryEntry | None:
        asked = time.monotonic()
        state = partial(self._sources.state, name, ask_stores=validate)
        # Only a name with a folder gets an entry, so clients cannot grow the registry.
        if name not in self._entries and await state() == FolderState():
            return None
        entry = self._entries.setdefault(name, RegistryEntry())
        entry.requested |= validate
        async with entry.lock:
            if self._entries.get(name) is not entry:
                return await self._refresh(name, validate)
            # Requests that waited for the lock share one read, if it began after they arrived.
            if entry.refreshed_at <= asked:
                began, seen = time.monotonic(), await state()
                if seen.ref and seen.ref != entry.ref:
                    seen = await self._sources.settled_state(name)
                    await self._download_successor(entry, seen)
                entry.refreshed_at, entry.copying = began, seen.copying
                if not seen.copying and (seen.ref != entry.ref or not seen.ref):
                    self.adopt(name, entry, seen, EntryState.UNVALIDATED)
                    await self._validate(entry, thorough=validate or entry.pinned)
            if validate and not entry.copying:
                await self._make_usable(entry)
        return None if entry.missing else entry

    async def _download_successor(self, entry: RegistryEntry, seen: FolderState) -> None:
        """Let the version in memory serve until the one that replaces it has been downloaded."""
        if seen.stored and not seen.copying and self._versions.in_memory(entry):
            # Validation meets the same refusal again, and records it.
            await _refusal_of(self._download(seen.stored))

    async def _make_usable(self, entry: RegistryEntry) -> None:
        if entry.validated and entry.stored:
            # A copy that has lost files is made again, and must then be validated again.
            await self._download(entry.stored)
        if entry.state is EntryState.UNVALIDATED:
            await self._validate(entry, thorough=True)

    async def _download(self, stored: StoredAdapter) -> None:
        async with self._sources.holding(stored):
            pass

    async def _validate(self, entry: RegistryEntry, *, thorough: bool) -> None:
        """Record whether the entry's files are usable. Requests need a `thorough` validation."""
        if not entry.ref:
            return
        if entry.stored and not thorough:
            entry.error = name_problem(entry.ref.name, self._checks.base_names)
            return
        if refusal := await _refusal_of(self._check_version(entry, entry.ref, thorough)):
            entry.error = refusal
            return
        entry.error = entry.refusal
        if thorough:
            entry.state = EntryState.VALIDATED
        if entry.pinned:
            self._move_pin(entry.ref)

    async def _check_version(self, entry: RegistryEntry, ref: AdapterRef, thorough: bool) -> None:
        async with self._sources.holding(entry.stored):
            entry.added_tokens = await self.check_files(ref, thorough=thorough)


async def _refusal_of(work: Awaitable[None]) -> str | None:
    """Return why the work refused a version, if it did. A fault that may pass is raised."""
    try:
        await work
    except (AdapterUnavailableError, AdapterChangedError):
        raise
    except AdapterError as error:
        return str(error)
    return None
