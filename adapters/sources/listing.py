"""This module lists the subfolders of an --adapters folder."""

import asyncio
import os
import time
from pathlib import Path

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources.disk import Disk
from adapters.sources.faults import is_folder, raise_if_passing
from adapters.sources.files import NPY_WEIGHTS, PEFT_CONFIG

_DEBRIS = frozenset({"lost+found", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})


class Listing:
    """The names in one root. While the root cannot be listed, they stay as they last were."""

    def __init__(self, root: Path, disk: Disk) -> None:
        self.root = root
        self.names: set[str] = set()
        self._disk = disk
        self._update: asyncio.Task[None] | None = None
        self._unanswered_since: float | None = None

    @property
    def silence(self) -> float:
        """Return for how many seconds the root has been asked for a listing without giving one."""
        since = self._unanswered_since
        return 0.0 if since is None else time.monotonic() - since

    def start_update(self) -> asyncio.Task[None]:
        """Start listing the root, unless that is already under way."""
        if self._update is None or self._update.done():
            self._unanswered_since = self._unanswered_since or time.monotonic()
            self._update = asyncio.create_task(self._list())
        return self._update

    def close(self) -> None:
        if self._update:
            self._update.cancel()

    async def _list(self) -> None:
        try:
            folders, links = await self._disk.look(self.root, lambda: _scan(self.root))
            self._unanswered_since = None
            # A link can lead to another disk, which may hang by itself.
            found = await self._disk.survey(links, is_folder)
        except AdapterUnavailableError as error:
            self._disk.faults.note(f"--adapters {self.root}", error)
            return
        linked = {name for path, name in links.items() if found.get(path, name in self.names)}
        self.names = folders | linked


def check_root(root: Path) -> None:
    try:
        names = {path.name for path in root.iterdir()}
    except OSError as error:
        raise AdapterError(
            f"--adapters {root}: {error.strerror}. Give a folder whose subfolders are adapters."
        ) from None
    if names & {PEFT_CONFIG, NPY_WEIGHTS}:
        folders, links = _scan(root)
        if not folders and not any(map(is_folder, links)):
            raise AdapterError(
                f"--adapters {root} is itself an adapter. "
                f"Give its parent, or --adapter NAME={root}."
            )


def is_subfolder_name(name: str) -> bool:
    """Return whether a name is a single path component that is not hidden.

    This check is all that keeps a name from a client inside a root.
    """
    return 0 < len(name) <= 255 and name[0] != "." and "/" not in name and name not in _DEBRIS


def _scan(root: Path) -> tuple[set[str], dict[str, str]]:
    """Return the names of the root's subfolders, and of its links by path. No link is followed."""
    folders, links = set(), {}
    try:
        with os.scandir(root) as entries:
            for entry in entries:
                if not is_subfolder_name(entry.name):
                    continue
                if entry.is_symlink():
                    links[entry.path] = entry.name
                elif entry.is_dir():
                    folders.add(entry.name)
    except OSError as error:
        raise_if_passing(error)
    return folders, links
