"""This module keeps the registry's books: each name's entry, and who uses which version.

It never waits, and never reads the disk. It tells the engine when a version is no longer needed.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from adapters.errors import AdapterError
from adapters.identity import AdapterRef
from adapters.sources.folders import FolderState
from app.serving.entry import EntryState, RegistryEntry
from engines.protocol import Engine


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
        self._users: Counter[str] = Counter()

    @contextmanager
    def counted(self, ref: AdapterRef) -> Iterator[None]:
        """Count a use of this version. A replaced version is unloaded after its last use."""
        self.in_flight[ref.name] += 1
        self._users[ref.version] += 1
        try:
            yield
        except AdapterError as error:
            # The engine also refuses adapters that it could read, such as one that pins crowd out.
            if (entry := self.current.get(ref.version)) and type(error) is AdapterError:
                entry.error = str(error)
            raise
        finally:
            _count_down(self.in_flight, ref.name)
            users_left = _count_down(self._users, ref.version)
            if users_left == 0 and ref.version not in self.current:
                self._engine.unload_adapter(ref)

    def adopt(self, entry: RegistryEntry, seen: FolderState, state: EntryState) -> None:
        """Make what was seen on disk the entry's current version, and retire the old one."""
        if seen.ref != entry.ref:
            self.retire(entry)
        entry.ref, entry.error, entry.refusal = seen.ref, seen.conflict, None
        entry.state, entry.copying = state, False
        if seen.ref and not entry.unloaded:
            self.current[seen.ref.version] = entry

    def retire(self, entry: RegistryEntry) -> None:
        """Stop serving the entry's current version."""
        if entry.ref and entry.ref.version in self.current:
            del self.current[entry.ref.version]
            # If requests still use the version, `counted` unloads it after the last one. A pinned
            # version is unloaded at once, to give up its pin.
            if entry.pinned or entry.ref.version not in self._users:
                self._engine.unload_adapter(entry.ref)
        entry.info = None

    def forget(self, name: str) -> None:
        self.retire(self.entries.pop(name))

    def in_memory(self, entry: RegistryEntry) -> bool:
        return bool(entry.ref and entry.validated and entry.ref.version in self._engine.residents)


def _count_down(counter: Counter[str], key: str) -> int:
    """Subtract one and return what is left. A key that reaches zero is removed."""
    counter[key] -= 1
    left = counter[key]
    if left == 0:
        del counter[key]
    return left
