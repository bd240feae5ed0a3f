"""This module holds what the registry knows about one adapter name."""

import asyncio
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import structs

from adapters.identity import AdapterInfo, AdapterRef
from adapters.sources.stores.stored import StoredAdapter
from adapters.tokens import AddedTokens


class EntryState(Enum):
    """This says whether requests may use an entry's current version."""

    UNVALIDATED = auto()
    """The version has not passed validation. The next request for it validates it."""
    VALIDATED = auto()
    """The version has passed validation, and requests may use it."""
    UNLOADED = auto()
    """The name was unloaded. It stays so until it is loaded again or its folder changes."""


@dataclass
class RegistryEntry:
    """An entry holds what is known about one adapter name."""

    ref: AdapterRef | None = None
    """This is the current version. It is None before the first refresh, and without a folder."""
    stored: StoredAdapter | None = None
    """If the current version is in an object store, these are its objects."""
    info: AdapterInfo | None = None
    error: str | None = None
    """This says why the name is unusable. Requests still try it, unless there is a `refusal`."""
    refusal: str | None = None
    """This says why the engine refused to read this version. Requests do not make it try again."""
    state: EntryState = EntryState.UNVALIDATED
    copying: bool = False
    """This is true while new files are being written. `ref` is then still the old version."""
    pinned: bool = False
    requested: bool = False
    """This is true once a request has used the name."""
    refreshed_at: float = 0.0
    """This is the monotonic time at which the last refresh began, or 0 before the first."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    added_tokens: AddedTokens | None = None
    """Validation finds these in the version's tokenizer."""

    @property
    def ref_for_requests(self) -> AdapterRef | None:
        """Return the current version with its added tokens, which then outlast this entry."""
        if self.ref and self.added_tokens:
            return structs.replace(self.ref, added_tokens=self.added_tokens)
        return self.ref

    @property
    def validated(self) -> bool:
        return self.state is EntryState.VALIDATED

    @property
    def unloaded(self) -> bool:
        return self.state is EntryState.UNLOADED

    @property
    def unusable(self) -> bool:
        """Return whether the files were refused. A lack of room for sound files does not count."""
        return bool(self.refusal or (self.error and not self.validated))

    @property
    def unwanted(self) -> bool:
        """Return whether only a listing made this entry, and nothing is at work on it."""
        if self.requested or self.pinned or self.lock.locked():
            return False
        return self.state is EntryState.UNVALIDATED

    @property
    def missing(self) -> bool:
        """Return whether the folder is gone, so that only a pin or a given name keeps the entry."""
        return bool(self.refreshed_at) and not (self.ref or self.error or self.copying)
