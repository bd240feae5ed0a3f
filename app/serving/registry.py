"""The registry knows which names are served, and which version of its folder each stands for.

Every request refreshes its own name, so it gets the version that was current when it arrived. Only
an adapter that is in memory and comes from an object store is served without asking first.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from adapters.errors import AdapterError, AdapterUnavailableError, LoraplexError
from adapters.identity import AdapterInfo, AdapterRef
from adapters.sources.folders import SETTLE_SECONDS
from adapters.sources.hub import fetch_adapter
from adapters.sources.paths import holds_adapter
from adapters.sources.state import Place
from app.generation.tokenizer import Tokenizer
from app.serving.adapter_flags import (
    NO_SUCH_PIN,
    blaming,
    fetch_for_client,
    make_sources,
    open_disk,
)
from app.serving.entry import EntryState, RegistryEntry
from app.serving.file_checks import FileChecks
from app.serving.names import UnusableAdapterError, choose_adapter, name_problem, not_found
from app.serving.refresher import Refresher
from app.serving.versions import Versions
from app.serving.watcher import WATCH_SECONDS, Watcher
from app.settings import Settings
from engines.protocol import AdapterRead, Engine, Event

log = logging.getLogger("loraplex")

PATIENCE_SECONDS = 2.0
"""If the disk does not answer within this many seconds, the version in memory is served."""
RECHECK_SECONDS = 2.0
"""Requests for an adapter in memory have its object store asked about it at most this often."""
_COPYING = "Its files are still being written. Try again once the copy has ended."


class Registry:
    """The registry maps names to adapter versions, and tells the engine which to load or drop."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        tokenizer: Tokenizer,
        *,
        settle: float = SETTLE_SECONDS,
    ) -> None:
        self.base_names = settings.base_names
        self.base_name = self.base_names[0]
        self._versions = Versions(engine)
        self.in_flight = self._versions.in_flight
        """This counts the running requests for each adapter name, over all its versions."""
        self._settings = settings
        self._engine = engine
        self._disk = open_disk(settings)
        self._sources = make_sources(settings, self._disk, self._versions, settle)
        self._entries = self._versions.entries
        self._current = self._versions.current
        self._from_flags: dict[str, Path] = {}
        # The loads and unloads of one name take turns.
        self._admin: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[object]] = set()
        self._refresher = Refresher(
            self._sources,
            self._disk,
            self._versions,
            FileChecks(self.base_names, tokenizer, engine),
            self._move_pin,
        )
        self._watcher = Watcher(self._sources, self._versions, self._refresher)

    async def start(self) -> None:
        """List the folders, load what `--adapter` and `--pin` name, and start the watcher."""
        await self._sources.open()
        await self._watcher.refresh_names(patience=None)
        for flag in self._settings.adapter:
            name, _, source = flag.partition("=")
            with blaming(f"--adapter {flag}"):
                folder = self._from_flags[name] = await asyncio.to_thread(fetch_adapter, source)
                clash = "Another folder has this name. Rename one."
                await self._load(name, folder, clash=clash, pinned=name in self._settings.pin)
        for name in self._settings.pin:
            with blaming(f"--pin {name}"):
                entry = await self.refresh(name, validate=True)
                if not entry:
                    raise AdapterError(NO_SUCH_PIN)
                if not (entry.ref and entry.validated):
                    raise AdapterError(_COPYING if entry.copying else entry.error)
                entry.info = await self._engine.load_adapter(entry.ref, pinned=True)
                entry.pinned = True
        settings = self._settings
        if (
            settings.adapters
            or settings.upload_dir
            or settings.adapter
            or settings.loads_from_anywhere
        ):
            self._spawn(self._watcher.watch())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._watcher.close()
        await self._sources.aclose()

    def names(self) -> list[str]:
        """Return the names that /v1/models lists."""
        served = (
            name for name, e in self._entries.items() if not (e.unloaded or e.missing or e.unusable)
        )
        return sorted(name for name in served if not name_problem(name, self.base_names))

    def knows(self, name: str) -> bool:
        """Return whether the name has an entry, without a look at the disk."""
        return name in self._entries

    async def refresh_all(self) -> Mapping[str, RegistryEntry]:
        """Refresh the names whose folders have changed, and return every entry."""
        await self._watcher.catch_up()
        return self._entries

    async def resolve(self, model: str | None, lora: str | None) -> AdapterRef | None:
        """Return the adapter version that a request names, or None for the base model.

        This raises an `ApiError` if the name is unknown or its folder is unusable, and
        `AdapterUnavailableError` if the disk cannot tell just now.
        """
        name, param = choose_adapter(model, lora, self.base_names, self._entries)
        if name is None:
            return None
        entry = self._entries.get(name)
        if entry and self._versions.in_memory(entry):
            if entry.stored:
                self._sources.touch(entry.stored)
                if time.monotonic() - entry.refreshed_at > RECHECK_SECONDS:
                    self._watcher.refresh_soon(name)
            elif not entry.copying:
                with suppress(TimeoutError, AdapterUnavailableError):
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        await self.refresh(name, validate=True)
            if self._versions.in_memory(entry):
                return entry.ref_for_requests
        entry = await self.refresh(name, validate=True)
        if not entry or entry.unloaded:
            raise not_found(name, param, unloaded=entry is not None)
        if entry.ref and entry.validated and not entry.copying:
            return entry.ref_for_requests
        raise UnusableAdapterError(name, param, _COPYING if entry.copying else entry.error)

    @contextmanager
    def using(self, ref: AdapterRef | None) -> Iterator[None]:
        """Count a request's use of this version, or raise if the engine has refused its files."""
        if ref is None:
            yield
            return
        if (entry := self._current.get(ref.version)) and entry.refusal:
            raise AdapterError(entry.refusal)
        with self._refresher.logging_faults(ref.name), self._versions.counted(ref):
            yield

    def on_event(self, event: Event) -> None:
        """Record what the engine found when it read an adapter."""
        if isinstance(event, AdapterRead) and (entry := self._current.get(event.version)):
            entry.info, entry.error, entry.refusal = event.info, event.error, event.error
            if entry.ref and event.info:
                _log_left_out(entry.ref.name, event.info)

    async def load(
        self, name: str, path: str, *, inplace: bool, pinned: bool | None
    ) -> RegistryEntry:
        """Serve the folder at `path` under `name`. If it is refused, the name stays as it was."""
        clash = f"{name!r} already names another folder. Set load_inplace to replace it."
        with self._refresher.logging_faults(name):
            folder = await self._locate(path)
            async with self._admin.setdefault(name, asyncio.Lock()):
                return await self._load(
                    name, folder, clash=None if inplace else clash, pinned=pinned
                )

    async def unload(self, name: str) -> None:
        """Stop serving a name. Its running requests finish."""
        async with self._admin.setdefault(name, asyncio.Lock()):
            entry = await self.refresh(name)
            if not entry or entry.unloaded:
                raise not_found(name, "lora_name", unloaded=entry is not None)
            async with entry.lock:
                self._versions.retire(entry)
                entry.pinned, entry.state = False, EntryState.UNLOADED
                # A name that the load route gave goes back to what it meant before, if anything.
                if self._sources.named.get(name) != self._from_flags.get(name):
                    del self._sources.named[name]
                    if name in self._from_flags:
                        self._sources.named[name] = self._from_flags[name]
                    self._refresher.adopt(
                        name, entry, await self._sources.state(name), EntryState.UNLOADED
                    )

    async def is_served_from_elsewhere(self, name: str, folder: Path) -> bool:
        """Return whether the name stands for an adapter in any other folder than this one."""
        seen = await self._sources.state(name)
        if seen.conflict or seen.stored or name in self._sources.named:
            return True
        if not seen.ref or Path(seen.ref.path) == folder:
            return False
        return await self._disk.look(seen.ref, partial(holds_adapter, Path(seen.ref.path)))

    async def try_out(self, ref: AdapterRef) -> AdapterInfo:
        """Check a folder and have the engine read it, without serving it."""
        await self._refresher.check_files(ref, thorough=True)
        with self._versions.counted(ref):
            return await self._engine.load_adapter(ref)

    async def swap(
        self, name: str, move: Callable[[], Awaitable[None]], *, checked: AdapterInfo | None
    ) -> RegistryEntry:
        """Let `move` replace or remove a name's folder, and return a copy of its entry after that.

        Requests wait for the move, but not for the files to settle. `checked` is what `try_out`
        said of the new files.
        """
        async with self._admin.setdefault(name, asyncio.Lock()):
            # An entry that was refreshed and has no folder is not listed.
            absent = RegistryEntry(refreshed_at=time.monotonic())
            entry = self._entries.setdefault(name, absent)
            async with entry.lock:
                self._entries[name] = entry
                await move()
                entry.refreshed_at, seen = time.monotonic(), await self._sources.state(name)
                if checked and seen.ref:
                    entry.added_tokens = await self._refresher.check_files(seen.ref, thorough=True)
                state = EntryState.VALIDATED if checked and seen.ref else EntryState.UNVALIDATED
                self._refresher.adopt(name, entry, seen, state)
                entry.info = checked
            if checked and seen.ref and entry.pinned:
                self._spawn(self._pin(seen.ref))
            elif checked and seen.ref:
                # The version is in place by now, so a failure to load it is left to its requests.
                with suppress(AdapterError), self._versions.counted(seen.ref):
                    await self._engine.load_adapter(seen.ref)
            return replace(entry)

    async def _locate(self, path: str) -> Place:
        """Return the folder that a client's `path` stands for, if the flags let it name that."""
        if self._settings.loads_from_anywhere:
            return await self._disk.look(path, partial(fetch_for_client, path))
        return await self._sources.confine(path)

    async def _load(
        self, name: str, folder: Place, *, clash: str | None, pinned: bool | None
    ) -> RegistryEntry:
        """Load a folder under a name.

        `clash` is the error to raise if the name has another folder, or None to replace that
        folder.
        """
        if problem := name_problem(name, self.base_names):
            raise AdapterError(problem)
        old, before = self._entries.get(name, RegistryEntry()), await self._sources.state(name)
        same = await self._disk.look(folder, partial(_is_same, before.place, folder))
        if clash and not same and not old.unloaded and (before.ref or before.conflict):
            raise AdapterError(clash)
        seen = await self._sources.settled_state(name, None if same else folder)
        if not (seen.ref and seen.place) or seen.copying:
            raise AdapterError(_COPYING)
        async with self._sources.holding(seen.stored):
            added = await self._refresher.check_files(seen.ref, thorough=True)
        was_pinned = old.pinned
        pinned = was_pinned if pinned is None else pinned
        with self._versions.counted(seen.ref):
            if was_pinned and not pinned and seen.ref == old.ref:
                self._engine.unload_adapter(seen.ref)
            # A pinned version's successor is pinned afterwards, since only one of them may fit.
            info = await self._engine.load_adapter(seen.ref, pinned=pinned and not was_pinned)
            if seen.ref.version not in self._current:  # `on_event` knows only current versions.
                _log_left_out(name, info)
            entry = self._entries.setdefault(name, old)
            async with entry.lock:
                self._entries[name] = entry
                if not same or name in self._from_flags:
                    self._sources.named[name] = seen.place
                self._refresher.adopt(name, entry, seen, EntryState.VALIDATED)
                entry.info, entry.error, entry.pinned = info, None, pinned
                entry.added_tokens, entry.refreshed_at = added, time.monotonic()
            if pinned and was_pinned:
                await self._engine.load_adapter(seen.ref, pinned=True)
        return entry

    async def refresh(self, name: str, *, validate: bool = False) -> RegistryEntry | None:
        """Bring one name up to date. Return its entry, or None if it has no folder."""
        return await self._refresher.refresh(name, validate=validate)

    def _move_pin(self, ref: AdapterRef) -> None:
        self._spawn(self._pin(ref))

    async def _pin(self, ref: AdapterRef) -> None:
        """Move a pin to a new version. After a passing fault, try again less and less often."""
        delay = WATCH_SECONDS
        while (entry := self._current.get(ref.version)) and entry.pinned:
            try:
                with self.using(ref):
                    await self._engine.load_adapter(ref, pinned=True)
                return
            except AdapterUnavailableError:
                await asyncio.sleep(delay)
                delay *= 2
            except LoraplexError as error:
                log.warning("The new version of adapter %r is not pinned: %s", ref.name, error)
                return

    def _spawn(self, work: Coroutine[None, None, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _is_same(one: Place | None, other: Place) -> bool:
    if isinstance(one, Path) and isinstance(other, Path):
        return one.resolve() == other.resolve()
    return one == other


def _log_left_out(name: str, info: AdapterInfo) -> None:
    if info.tower_tensors:
        log.info(
            "Adapter %r: %d tensors are left out, because text never passes through their modules.",
            name,
            info.tower_tensors,
        )
