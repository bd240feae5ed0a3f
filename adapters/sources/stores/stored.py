"""This module says which objects of a store make one version of an adapter."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from adapters.sources.files import FILES, NPY_CONFIG, NPY_WEIGHTS, PICKLE, SAFETENSORS
from adapters.sources.paths import ADAPTER_FILES, is_folder_name

_WEIGHTS = (SAFETENSORS, PICKLE, NPY_WEIGHTS)
"""The first of these that is there is the one that gets read."""
_ENDINGS = tuple(f"/{file}" for file in FILES)


class StoredFile(NamedTuple):
    size: int
    etag: str | None
    modified: float


@dataclass(frozen=True)
class StoredAdapter:
    """This is one version of an adapter in a store."""

    store: str
    folder: str
    """This is the path below the store's URL."""
    files: Mapping[str, StoredFile]
    """The keys are members of `FILES`, so no object's key decides where a local file goes."""

    @property
    def url(self) -> str:
        return f"{self.store}/{self.folder}"

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    @property
    def weights(self) -> StoredFile | None:
        return next((self.files[file] for file in _WEIGHTS if file in self.files), None)

    @cached_property
    def fingerprint(self) -> str:
        seen = [self.url, sorted(self.files.items())]
        return hashlib.blake2b(ascii(seen).encode(), digest_size=16).hexdigest()


def split_key(key: str) -> tuple[str, str] | None:
    """Return the adapter's folder and the file's name, or None if no adapter needs this object."""
    for ending in _ENDINGS:
        if key.endswith(ending) and is_stored_name(folder := key.removesuffix(ending)):
            return folder, ending[1:]
    return None


def is_stored_name(name: str) -> bool:
    return is_folder_name(name) and name.isprintable()


def adapter_of(store: str, folder: str, files: Mapping[str, StoredFile]) -> StoredAdapter | None:
    """Return the adapter that these files make, without the forms of its weights that go unread."""
    if not files.keys() & ADAPTER_FILES:
        return None
    unread: set[str] = set()
    if SAFETENSORS in files:
        unread = {PICKLE, NPY_CONFIG, NPY_WEIGHTS}
    elif PICKLE in files:
        unread = {NPY_CONFIG, NPY_WEIGHTS}
    return StoredAdapter(store, folder, {n: file for n, file in files.items() if n not in unread})
