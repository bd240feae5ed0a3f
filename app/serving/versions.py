"""This module keeps the registry's books: each name's entry, and who uses which version.

It never waits, and never reads the disk. It tells the engine when a version is no longer needed.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from adapters.errors import AdapterError
from adapters.identity import AdapterRef
from adapters.sources.state import FolderState
from app.serving.entry import EntryState, RegistryEntry
from engines.protocol import Engine

K = TypeVar("K")


class Versions:
    def __init__(self, engine: Engine) -> None:
        self.entries: dict[str, RegistryEntry] = {}
        """This maps each name to its entry."""
        self.current: dict[str, RegistryEntry] = {}
        """This maps each version that is being served to its entry."""
        self.in_flight: Counter[str] = Counter()
        """This counts the running requests for each name, over all its versions."""
        self._engine = engine
        # This counts the requests and loads that use each version.
        self._users: Counter[AdapterRef] = Counter()

    @contextmanager
    def counted(self, ref: AdapterRef) -> Iterator[None]:
        """Count a use of this version. A replaced version is unloaded after its last use."""
        self.in_flight[ref.name] += 1
        self._users[ref] += 1
        try:
            yield
        except AdapterError as error:
            # The engine also refuses adapters that it could read, such as one that pins crowd out.
            if (entry := self.current.get(ref.version)) and type(error) is AdapterError:
                entry.error = str(error)
            raise
        finally:
            _count_down(self.in_flight, ref.name)
            _count_down(self._users, ref)
            if ref.version not in self.current and not self._is_used(ref.version):
                self._engine.unload_adapter(ref)

    def adopt(self, entry: RegistryEntry, seen: FolderState, state: EntryState) -> None:
        """Make what was seen on disk the entry's current version, and retire the old one."""
        if seen.ref != entry.ref:
            self.retire(entry)
        entry.ref, entry.error, entry.refusal = seen.ref, seen.conflict, None
        entry.stored, entry.state, entry.copying = seen.stored, state, False
        if seen.ref and not entry.unloaded:
            self.current[seen.ref.version] = entry

    def retire(self, entry: RegistryEntry) -> None:
        """Stop serving the entry's current version."""
        if entry.ref and entry.ref.version in self.current:
            del self.current[entry.ref.version]
            # If requests still use the version, `counted` unloads it after the last one. A pinned
            # version is unloaded at once, to give up its pin.
            if entry.pinned or not self._is_used(entry.ref.version):
                self._engine.unload_adapter(entry.ref)
        entry.info = None

    def forget(self, name: str) -> None:
        self.retire(self.entries.pop(name))

    def in_memory(self, entry: RegistryEntry) -> bool:
        return bool(entry.ref and entry.validated and entry.ref.version in self._engine.residents)

    def paths_in_use(self) -> set[str]:
        pinned = {entry.ref.path for entry in self.current.values() if entry.ref and entry.pinned}
        return pinned | {ref.path for ref in self._users}

    def paths_in_memory(self) -> set[str]:
        entries = (self.current.get(version) for version in self._engine.residents)
        return {entry.ref.path for entry in entries if entry and entry.ref}

    def release(self, path: str) -> None:
        """Make the next request for the adapter in this folder fetch and check its files again."""
        for entry in self.current.values():
            if entry.ref and entry.ref.path == path:
                entry.state = EntryState.UNVALIDATED
                # A version in memory still needs its folder, for its templates and its tokenizer.
                if not entry.pinned:
                    self._engine.unload_adapter(entry.ref)

    def _is_used(self, version: str) -> bool:
        """A request's reference has the version's added tokens, and a load's does not."""
        return any(ref.version == version for ref in self._users)


def _count_down(counter: Counter[K], key: K) -> None:
    """Subtract one. A key that reaches zero is removed."""
    counter[key] -= 1
    if counter[key] == 0:
        del counter[key]
