"""The registry knows which names are served, and which version of its folder each stands for.

To refresh a name is to read its folder's state from the disk. To validate a version is to check its
files without loading the weights. Every request refreshes its own name, so it gets the version that
was current when it arrived.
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
from adapters.sources.folders import SETTLE_SECONDS, AdapterFolders, FolderState
from adapters.sources.hub import fetch_adapter
from adapters.sources.paths import holds_adapter
from adapters.sources.precheck import check_files
from adapters.tokens import AddedTokens
from app.generation.own_tokenizer import read_added_tokens
from app.generation.tokenizer import Tokenizer
from app.serving.adapter_flags import NO_SUCH_PIN, blaming, fetch_for_client, open_disk
from app.serving.entry import EntryState, RegistryEntry
from app.serving.names import UnusableAdapterError, choose_adapter, name_problem, not_found
from app.serving.versions import Versions
from app.serving.watcher import WATCH_SECONDS, Watcher
from app.settings import Settings
from engines.protocol import AdapterRead, Engine, Event

log = logging.getLogger("loraplex")

PATIENCE_SECONDS = 2.0
"""If the disk does not answer within this many seconds, the version in memory is served."""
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
        self._tokenizer = tokenizer
        self._disk = open_disk(settings)
        self._folders = AdapterFolders(settings.adapters, self._disk, settle, settings.upload_dir)
        self._entries = self._versions.entries
        self._current = self._versions.current
        self._from_flags: dict[str, Path] = {}
        # The loads and unloads of one name take turns.
        self._admin: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[object]] = set()
        self._watcher = Watcher(self._folders, self._versions, self.refresh)

    async def start(self) -> None:
        """List the folders, load what `--adapter` and `--pin` name, and start the watcher."""
        await self._folders.check_roots()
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
        if self._folders.roots or self._from_flags or self._settings.loads_from_anywhere:
            self._spawn(self._watcher.watch())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._watcher.close()
        self._folders.close()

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
            if not entry.copying:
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
        with self._logging_faults(ref.name), self._versions.counted(ref):
            yield

    @contextmanager
    def _logging_faults(self, name: str) -> Iterator[None]:
        try:
            yield
        except AdapterUnavailableError as error:
            self._disk.faults.note(name, error)
            raise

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
        with self._logging_faults(name):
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
                if self._folders.named.get(name) != self._from_flags.get(name):
                    del self._folders.named[name]
                    if name in self._from_flags:
                        self._folders.named[name] = self._from_flags[name]
                    self._adopt(name, entry, await self._folders.state(name), EntryState.UNLOADED)

    async def is_served_from_elsewhere(self, name: str, folder: Path) -> bool:
        """Return whether the name stands for an adapter in any other folder than this one."""
        seen = await self._folders.state(name)
        if seen.conflict or name in self._folders.named:
            return True
        if not seen.ref or Path(seen.ref.path) == folder:
            return False
        return await self._disk.look(seen.ref, partial(holds_adapter, Path(seen.ref.path)))

    async def try_out(self, ref: AdapterRef) -> AdapterInfo:
        """Check a folder and have the engine read it, without serving it."""
        await self._disk.look(ref, partial(self._validate_files, ref, True))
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
                entry.refreshed_at, seen = time.monotonic(), await self._folders.state(name)
                if checked and seen.ref:
                    validate = partial(self._validate_files, seen.ref, True)
                    entry.added_tokens = await self._disk.look(seen.ref, validate)
                state = EntryState.VALIDATED if checked and seen.ref else EntryState.UNVALIDATED
                self._adopt(name, entry, seen, state)
                entry.info = checked
            if checked and seen.ref and entry.pinned:
                self._spawn(self._pin(seen.ref))
            elif checked and seen.ref:
                # The version is in place by now, so a failure to load it is left to its requests.
                with suppress(AdapterError), self._versions.counted(seen.ref):
                    await self._engine.load_adapter(seen.ref)
            return replace(entry)

    async def _locate(self, path: str) -> Path:
        """Return the folder that a client's `path` stands for, if the flags let it name that."""
        if self._settings.loads_from_anywhere:
            return await self._disk.look(path, partial(fetch_for_client, path))
        return await self._folders.confine(path)

    async def _load(
        self, name: str, folder: Path, *, clash: str | None, pinned: bool | None
    ) -> RegistryEntry:
        """Load a folder under a name.

        `clash` is the error to raise if the name has another folder, or None to replace that
        folder.
        """
        if problem := name_problem(name, self.base_names):
            raise AdapterError(problem)
        old, before = self._entries.get(name, RegistryEntry()), await self._folders.state(name)
        same = await self._disk.look(folder, partial(_is_of, before.ref, folder))
        if clash and not same and not old.unloaded and (before.ref or before.conflict):
            raise AdapterError(clash)
        seen = await self._folders.settled_state(name, None if same else folder)
        if not seen.ref or seen.copying:
            raise AdapterError(_COPYING)
        added = await self._disk.look(seen.ref, partial(self._validate_files, seen.ref, True))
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
                    self._folders.named[name] = Path(seen.ref.path)
                self._adopt(name, entry, seen, EntryState.VALIDATED)
                entry.info, entry.error, entry.pinned = info, None, pinned
                entry.added_tokens, entry.refreshed_at = added, time.monotonic()
            if pinned and was_pinned:
                await self._engine.load_adapter(seen.ref, pinned=True)
        return entry

    async def refresh(self, name: str, *, validate: bool = False) -> RegistryEntry | None:
        """Bring one name up to date with the disk.

        Return its entry, or None if it has no folder.
        """
        with self._logging_faults(name):
            # The deadline covers the wait for the entry's lock too.
            async with self._disk.deadline():
                return await self._refresh(name, validate)

    async def _refresh(self, name: str, validate: bool) -> RegistryEntry | None:
        asked = time.monotonic()
        # Only a name with a folder gets an entry, so clients cannot grow the registry.
        if name not in self._entries and await self._folders.state(name) == FolderState():
            return None
        entry = self._entries.setdefault(name, RegistryEntry())
        entry.requested |= validate
        async with entry.lock:
            if self._entries.get(name) is not entry:
                return await self._refresh(name, validate)
            # Requests that waited for the lock share one read, if it began after they arrived.
            if entry.refreshed_at <= asked:
                began, seen = time.monotonic(), await self._folders.state(name)
                if seen.ref and seen.ref != entry.ref:
                    seen = await self._folders.settled_state(name)
                entry.refreshed_at, entry.copying = began, seen.copying
                if not seen.copying and (seen.ref != entry.ref or not seen.ref):
                    self._adopt(name, entry, seen, EntryState.UNVALIDATED)
                    await self._validate(entry, thorough=validate or entry.pinned)
            if validate and entry.state is EntryState.UNVALIDATED and not entry.copying:
                await self._validate(entry, thorough=True)
        return None if entry.missing else entry

    async def _validate(self, entry: RegistryEntry, *, thorough: bool) -> None:
        """Record whether the entry's files are usable.

        Only a `thorough` validation, which also checks the adapter's tokenizer, lets requests use
        them.
        """
        if not entry.ref:
            return
        try:
            validate = partial(self._validate_files, entry.ref, thorough)
            added = await self._disk.look(entry.ref, validate)
        except AdapterUnavailableError:
            raise
        except AdapterError as error:
            entry.error = str(error)
            return
        entry.error = None
        if thorough:
            entry.state, entry.added_tokens = EntryState.VALIDATED, added
        if entry.pinned:
            self._spawn(self._pin(entry.ref))

    def _validate_files(self, ref: AdapterRef, thorough: bool) -> AddedTokens | None:
        """Return the tokens that the adapter adds. Only a `thorough` validation looks for any."""
        if problem := name_problem(ref.name, self.base_names):
            raise AdapterError(problem)
        check_files(Path(ref.path))
        added = read_added_tokens(Path(ref.path), self._tokenizer) if thorough else None
        if added and "added_tokens" not in self._engine.info.opted_in:
            raise AdapterError(
                f"Its tokenizer has added tokens, which the engine ({self._engine.info.name}) does "
                "not serve. Use --engine native, or merge the adapter into the model."
            )
        return added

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

    def _adopt(self, name: str, entry: RegistryEntry, seen: FolderState, state: EntryState) -> None:
        self._versions.adopt(entry, seen, state)
        # A pinned entry outlasts its folder, so the pin survives `rm -r` followed by a new copy.
        if seen == FolderState() and not entry.pinned and name not in self._folders.named:
            self._entries.pop(name, None)

    def _spawn(self, work: Coroutine[None, None, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _is_of(ref: AdapterRef | None, folder: Path) -> bool:
    return ref is not None and Path(ref.path).resolve() == folder.resolve()


def _log_left_out(name: str, info: AdapterInfo) -> None:
    if info.tower_tensors:
        log.info(
            "Adapter %r: %d tensors are left out, because text never passes through their modules.",
            name,
            info.tower_tensors,
        )
