"""This module finds the adapters below a root's subfolders, at a bounded cost for each update.

A new folder is read at once. Known folders are read again in turns, because a file server reports
no changes, and some mounts do not even keep a folder's modification time.
"""

import os
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from adapters.sources.disk import Disk
from adapters.sources.faults import is_folder, raise_if_passing
from adapters.sources.paths import (
    ADAPTER_FILES,
    MAX_DEPTH,
    is_subfolder_name,
    link_stays_inside,
    may_enter,
    top_of,
)

TURN = 150
"""One update reads at most this many known folders of each kind."""
_TURN_SECONDS = 0.1
_NEW_SECONDS = 2.0
"""On a slow disk, the new folders that are not read in this time wait for the next update."""

Kind = Literal["parent", "adapter", "empty"]


@dataclass(frozen=True, slots=True)
class _Contents:
    holds_adapter: bool = False
    subfolders: tuple[str, ...] = ()

    @property
    def kind(self) -> Kind:
        """Each kind takes its own turns, so that many adapters do not delay a run's checkpoints."""
        if self.subfolders:
            return "parent"
        return "adapter" if self.holds_adapter else "empty"


class Tree:
    """Folders are known by their names, which are their paths relative to the root."""

    def __init__(self, root: Path, disk: Disk) -> None:
        self.tops: set[str] = set()
        """These are the root's own subfolders."""
        self.adapters: set[str] = set()
        """These folders hold an adapter."""
        self._root = root
        self._disk = disk
        self._contents: dict[str, _Contents] = {}
        # This counts the adapters below each of the root's subfolders.
        self._nested: Counter[str] = Counter()
        # These dictionaries serve as queues from which any member can be removed.
        self._unread: dict[str, None] = {}
        self._turns: dict[Kind, dict[str, None]] = {"parent": {}, "adapter": {}, "empty": {}}
        self._changing: dict[str, None] = {}

    @property
    def groups(self) -> set[str]:
        """Return the root's subfolders that hold no adapter themselves, but have some below."""
        return self._nested.keys() - self.adapters

    def set_tops(self, tops: set[str]) -> None:
        if tops != self.tops:
            self._replace(self.tops, tops)
            self.tops = tops

    def doubt(self, name: str) -> None:
        """Have the next update read this folder and its parents, out of turn."""
        while name:
            if name in self._contents:
                self._changing[name] = None
            name = name.rpartition("/")[0]

    async def update(self) -> None:
        changing, self._changing = self._changing, {}
        for queue in changing, *self._turns.values():
            await self._read(list(islice(queue, TURN)), _TURN_SECONDS)
        end = time.monotonic() + _NEW_SECONDS
        for _ in range(MAX_DEPTH):
            await self._read(list(self._unread), end - time.monotonic())

    async def _read(self, names: list[str], seconds: float) -> None:
        end = time.monotonic() + seconds
        # The disk knows a folder that hangs by its whole path.
        prefix = f"{self._root}/"

        def read(path: str) -> _Contents | None:
            if time.monotonic() > end:
                return None
            return _read_folder(self._root, path.removeprefix(prefix))

        found = await self._disk.survey((prefix + name for name in names), read)
        for path, contents in found.items():
            if contents:
                self._record(path.removeprefix(prefix), contents)

    def _record(self, name: str, contents: _Contents) -> None:
        if name not in self._contents:
            return  # Its parent was read first, and no longer has it.
        before = self._contents[name]
        if contents != before or name in self._unread:
            self._set_holds_adapter(name, contents.holds_adapter)
            if contents.subfolders != before.subfolders:
                self._replace(_paths(name, before.subfolders), _paths(name, contents.subfolders))
            # A folder that is being filled will soon change again.
            if contents.kind != "adapter":
                self._changing[name] = None
        self._contents[name] = contents
        self._unread.pop(name, None)
        self._turns[before.kind].pop(name, None)
        self._turns[contents.kind][name] = None

    def _replace(self, before: set[str], after: set[str]) -> None:
        for name in before - after:
            contents = self._contents.pop(name)
            self._set_holds_adapter(name, False)
            self._replace(_paths(name, contents.subfolders), set())
            for queue in self._unread, self._changing, self._turns[contents.kind]:
                queue.pop(name, None)
        new = after - before
        self._contents |= dict.fromkeys(new, _Contents())
        self._unread |= dict.fromkeys(new)

    def _set_holds_adapter(self, name: str, holds: bool) -> None:
        if holds == (name in self.adapters):
            return
        if holds:
            self.adapters.add(name)
        else:
            self.adapters.remove(name)
        if "/" in name:
            top = top_of(name)
            self._nested[top] += 1 if holds else -1
            if not self._nested[top]:
                del self._nested[top]


def _paths(parent: str, subfolders: Iterable[str]) -> set[str]:
    return {f"{parent}/{subfolder}" for subfolder in subfolders}


def _read_folder(root: Path, name: str) -> _Contents:
    holds_adapter, subfolders = False, []
    try:
        with os.scandir(f"{root}/{name}") as entries:
            for entry in entries:
                if entry.name in ADAPTER_FILES:
                    holds_adapter = True
                elif is_subfolder_name(entry.name) and _is_subfolder(root, name, entry):
                    subfolders.append(entry.name)
    except OSError as error:
        raise_if_passing(error)
    if subfolders and (name.count("/") + 1 == MAX_DEPTH or not may_enter(root, name)):
        subfolders = []
    return _Contents(holds_adapter, tuple(sorted(subfolders)))


def _is_subfolder(root: Path, parent: str, entry: os.DirEntry[str]) -> bool:
    if not entry.is_symlink():
        return entry.is_dir()
    return is_folder(entry.path) and link_stays_inside(root, f"{parent}/{entry.name}")
