"""The catalog knows which adapters a store holds, and whether each has been copied in full.

A store replaces one object at a time, so a copy puts the new config beside the old weights for a
while. A version therefore counts only once it has been seen twice, with a quiet time in between.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from adapters.errors import AdapterError
from adapters.sources.faults import FaultLog
from adapters.sources.files import FILES
from adapters.sources.paths import MAX_DEPTH, is_subfolder_name
from adapters.sources.stores.client import (
    BAD_KEY,
    SILENCE_SECONDS,
    BadKeyError,
    Page,
    StoreClient,
    StoreDownError,
    StoreError,
)
from adapters.sources.stores.stored import (
    StoredAdapter,
    StoredFile,
    adapter_of,
    is_stored_name,
    split_key,
)

log = logging.getLogger("loraplex")

POLL_SECONDS = 5.0
"""The pause between listings. It is longer after a long one, as a store bills for each page."""
QUIET_SECONDS = 2.0
WEIGHTS_SECONDS = 30.0
"""This is the quiet time if only the small files are new, since the weights may be on their way."""
_DOWN_SECONDS = 1.0
"""For this long after a store failed to answer, a look-up fails without asking it."""
_BATCH = 200
_SUBFOLDERS = {str(PurePosixPath(file).parent) for file in FILES if "/" in file}


@dataclass
class Sighting:
    adapter: StoredAdapter
    quiet_at: float
    """If a look that begins after this monotonic time finds the same, the version has settled."""
    looked_at: float
    """The last look that found this version began at this time."""
    old_weights: StoredFile | None
    """These are the weights of the last version that had settled."""

    @property
    def settled(self) -> bool:
        return self.looked_at >= self.quiet_at


class Catalog:
    """While the store cannot be listed, the catalog stays as it last was."""

    def __init__(self, client: StoreClient, faults: FaultLog) -> None:
        self.client = client
        self.sightings: dict[str, Sighting] = {}
        self._faults = faults
        self._update: asyncio.Task[None] | None = None
        self._next_update = 0.0
        self._down_until, self._down_because = 0.0, ""
        self._unlistable: set[str] = set()

    def close(self) -> None:
        if self._update:
            self._update.cancel()

    async def check(self) -> None:
        """Raise an `AdapterError` for the operator if the store cannot be listed."""
        url = self.client.url
        try:
            page: Page = await anext(self.client.list_all(), {})
        except BadKeyError:
            return
        except StoreError as error:
            raise AdapterError(f"--adapters {url}: {error.cause}. {self.client.advice}") from None
        if adapter_of(url, "", page) and not any(map(split_key, page)):
            raise AdapterError(f"--adapters {url} is itself an adapter. Give its parent.")

    def start_update(self) -> asyncio.Task[None]:
        """Start listing the store if that is due, and return the latest listing."""
        if self._update is None or (self._update.done() and time.monotonic() >= self._next_update):
            self._update = asyncio.create_task(self._list())
        return self._update

    async def look_up(self, folder: str) -> None:
        """Ask the store about one adapter now."""
        if not is_stored_name(folder):
            return
        began = time.monotonic()
        if began < self._down_until:
            raise StoreDownError(self._down_because)
        try:
            page = await self._list_adapter(folder)
        except StoreDownError as error:
            self._down_until, self._down_because = time.monotonic() + _DOWN_SECONDS, error.cause
            raise
        files = {file: page[key] for file in FILES if (key := f"{folder}/{file}") in page}
        self._record(folder, files, began)

    async def settle(self, folder: str) -> None:
        """Wait for a version to settle, unless its files go on changing or that takes long."""
        for _ in range(2):
            seen = self.sightings.get(folder)
            if not seen or seen.settled or seen.quiet_at > time.monotonic() + QUIET_SECONDS:
                return
            # An event loop's timer may be early by a millisecond.
            await asyncio.sleep(seen.quiet_at - time.monotonic() + 0.01)
            await self.look_up(folder)

    async def _list_adapter(self, folder: str) -> Page:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                page, subfolders = await self.client.list_folder(folder)
                for subfolder in {f"{folder}/{name}" for name in _SUBFOLDERS} & set(subfolders):
                    page |= (await self.client.list_folder(subfolder))[0]
        except TimeoutError:
            raise StoreDownError("it does not answer") from None
        return page

    async def _list(self) -> None:
        began = time.monotonic()
        found: dict[str, dict[str, StoredFile]] = defaultdict(dict)
        unlistable: set[str] = set()
        try:
            async for page in self._walk("", unlistable):
                for key, stored in page.items():
                    if parts := split_key(key):
                        found[parts[0]][parts[1]] = stored
        except StoreError as error:
            self._faults.note(self.client.url, error)
            self._next_update = time.monotonic() + POLL_SECONDS
            return
        for folder in unlistable - self._unlistable:
            where = f"{self.client.url}/{folder}"
            log.warning("%r cannot be listed: %s. Delete that object.", where, BAD_KEY)
        self._unlistable = unlistable
        for index, folder in enumerate(found.keys() | self.sightings.keys()):
            if folder in found or not self._is_unlistable(folder):
                self._record(folder, found.get(folder, {}), began)
            if index % _BATCH == 0:
                await asyncio.sleep(0)
        now = time.monotonic()
        self._next_update = now + max(POLL_SECONDS, 10 * (now - began))

    async def _walk(self, folder: str, unlistable: set[str]) -> AsyncIterator[Page]:
        """Yield the objects below a folder. A key that is not a path hides only its own folder."""
        try:
            async for page in self.client.list_all(folder):
                yield page
            return
        except BadKeyError:
            pass
        try:
            page, subfolders = await self.client.list_folder(folder)
        except BadKeyError:
            unlistable.add(folder)
            return
        yield page
        for subfolder in subfolders:
            # One level more than names have is needed for an adapter's own subfolders.
            if subfolder.count("/") <= MAX_DEPTH and is_subfolder_name(subfolder.split("/")[-1]):
                async for page in self._walk(subfolder, unlistable):
                    yield page

    def _is_unlistable(self, folder: str) -> bool:
        return any(not bad or f"{folder}/".startswith(f"{bad}/") for bad in self._unlistable)

    def _record(self, folder: str, files: dict[str, StoredFile], began: float) -> None:
        """Take in what a look found, unless a later look has already ended."""
        before = self.sightings.get(folder)
        if before and before.looked_at > began:
            return
        adapter = adapter_of(self.client.url, folder, files)
        if not adapter:
            self.sightings.pop(folder, None)
        elif before and before.adapter == adapter:
            before.looked_at = began
        elif before:
            old_weights = before.adapter.weights if before.settled else before.old_weights
            awaits_weights = old_weights and old_weights == adapter.weights
            quiet_at = time.monotonic() + (WEIGHTS_SECONDS if awaits_weights else QUIET_SECONDS)
            self.sightings[folder] = Sighting(adapter, quiet_at, began, old_weights)
        else:
            self.sightings[folder] = Sighting(adapter, _first_quiet_at(adapter), began, None)


def _first_quiet_at(adapter: StoredAdapter) -> float:
    """Go by the store's own times, for an adapter of which nothing earlier is known."""
    newest = max(file.modified for file in adapter.files.values())
    awaits_weights = adapter.weights and newest - adapter.weights.modified > WEIGHTS_SECONDS
    # The wait is capped, because the store's clock may be ahead of ours.
    age = max(0.0, time.time() - newest)
    return time.monotonic() + (WEIGHTS_SECONDS if awaits_weights else QUIET_SECONDS) - age
