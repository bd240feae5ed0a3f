"""This module lists the names in a folder of adapters."""

import asyncio
import os
import time
from collections.abc import Iterable
from pathlib import Path

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources.disk import Disk
from adapters.sources.faults import is_folder, raise_if_passing
from adapters.sources.files import NPY_WEIGHTS, PEFT_CONFIG
from adapters.sources.paths import is_subfolder_name, real
from adapters.sources.tree import Tree


class Listing:
    """The names in one root. While the root cannot be listed, they stay as they last were."""

    def __init__(self, root: Path, disk: Disk) -> None:
        self.root = root
        self.tree = Tree(root, disk)
        self._disk = disk
        self._update: asyncio.Task[None] | None = None
        self._unanswered_since: float | None = None

    @property
    def silence(self) -> float:
        """Return for how many seconds the root has been asked for a listing without giving one."""
        since = self._unanswered_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def names(self) -> set[str]:
        """Return the adapters, and the root's subfolders that may yet become one."""
        return (self.tree.tops - self.tree.groups) | self.tree.adapters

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
            tops = self.tree.tops
            linked = {name for path, name in links.items() if found.get(path, name in tops)}
            self.tree.set_tops(folders | linked)
            await self.tree.update()
        except AdapterUnavailableError as error:
            self._disk.faults.note(str(self.root), error)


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


def make_upload_dir(folder: Path, roots: Iterable[Path]) -> None:
    """Create --upload-dir, unless writing there would change an --adapters folder."""
    for root in roots:
        if real(folder).is_relative_to(real(root)) or real(root).is_relative_to(real(folder)):
            raise AdapterError(
                f"--upload-dir {folder} and --adapters {root} overlap, and the server never writes "
                "into an --adapters folder. Give uploads a folder apart; it is served too."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        next(folder.iterdir(), None)
    except OSError as error:
        raise AdapterError(
            f"--upload-dir {folder}: {error.strerror}. Give a folder that the server can write."
        ) from None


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
