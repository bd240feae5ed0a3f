"""An upload is written into a hidden folder, from which it takes its place in one step.

Everything here blocks. A staging folder holds:

    lock       held by the process that uses the folder, so that nobody else clears it away
    new/       the files that have arrived
    old/       the version that is being replaced, on a file system that cannot exchange folders
    target     the name under which `old` belongs
"""

import ctypes
import fcntl
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

PREFIX = ".upload-"
_SYNC_BYTES = 64 * 2**20
"""Data is forced to the disk this often, so that no single call has gigabytes to wait for."""
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class Staging:
    def __init__(self, folder: Path) -> None:
        """Take over a staging folder, or raise `BlockingIOError` if somebody is using it."""
        self.new = folder / "new"
        self._folder = folder
        self._root = folder.parent
        self._old = folder / "old"
        self._target = folder / "target"
        self._lock = lock_file(folder / "lock", wait=False)
        self._file: BinaryIO | None = None
        self._unsynced = 0

    @classmethod
    def create(cls, root: Path) -> Self:
        folder = root / f"{PREFIX}{secrets.token_hex(8)}"
        folder.mkdir()
        try:
            return cls(folder)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def begin_file(self, file: str) -> None:
        self._end_file()
        path = self.new / file
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("xb")

    def write(self, data: bytes) -> None:
        assert self._file, "begin_file comes first"
        self._file.write(data)
        self._unsynced += len(data)
        if self._unsynced >= _SYNC_BYTES:
            self._sync_file(self._file)

    def finish(self) -> None:
        """Force the files to the disk, so that a power cut cannot leave half of a version."""
        self._end_file()
        for folder, _, _ in os.walk(self.new):
            _sync_folder(Path(folder))

    def move_in(self, name: str) -> None:
        """Put the new files in the place of `name`. What was there goes with `discard`."""
        target = self._root / name
        if not target.exists():
            self._add(name)
        elif not exchange(self.new, target):
            self._replace_in_two_steps(name)
        _sync_folder(target.parent)

    def discard(self) -> None:
        """Delete the staging folder, after undoing a replacement that stopped halfway."""
        with self._lock:
            if self._file:
                # On a full disk, closing fails to write the last bytes, which nobody wants now.
                with suppress(OSError):
                    self._file.close()
            self._restore_old()
            # `old` goes before the rest, so that `_restore_old` never meets a part of it.
            for path in self._old, *self._folder.iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
        # NFS cannot remove a folder while a file in it is open. Another server that is starting
        # may also be removing these last files.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _add(self, name: str) -> None:
        """Add a folder together with its missing parents, so that no empty one is ever seen."""
        top = Path(name)
        while not (self._root / top.parent).exists():
            top = top.parent
        tree = self._folder / "tree"
        (tree / name).parent.mkdir(parents=True)
        self.new.rename(tree / name)
        (tree / top).rename(self._root / top)
        _sync_folder(self._root / top.parent)

    def _replace_in_two_steps(self, name: str) -> None:
        with self._target.open("xb") as note:
            note.write(os.fsencode(name))
            self._sync_file(note)
        (self._root / name).rename(self._old)
        try:
            self.new.rename(self._root / name)
        finally:
            self._restore_old()

    def _restore_old(self) -> None:
        if self._old.exists() and self.new.exists():
            target = self._root / os.fsdecode(self._target.read_bytes())
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                self._old.rename(target)

    def _end_file(self) -> None:
        if self._file:
            self._sync_file(self._file)
            self._file.close()
            self._file = None

    def _sync_file(self, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())
        self._unsynced = 0


def lock_file(path: Path, *, wait: bool) -> BinaryIO:
    """Lock a file until it is closed or the process ends. NFS locks only files open for writing."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file


def exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. Return False if that failed, as it does on NFS and macOS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return bool(renameat2(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0)


def _sync_folder(folder: Path) -> None:
    # Some network file systems cannot do this, and need not.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
