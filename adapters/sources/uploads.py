"""This module keeps the folder of `--upload-dir`, in which each upload is a plain PEFT folder.

Everything here blocks. Several servers may share the folder, so changes are made under a file lock.
"""

import errno
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adapters.errors import AdapterError
from adapters.sources.faults import is_file
from adapters.sources.files import FILES, PEFT_CONFIG
from adapters.sources.paths import MAX_DEPTH, is_subfolder_name
from adapters.sources.staging import PREFIX, Staging, lock_file

_MAX_PART_BYTES = 255
_DELETED = ".deleted-"

log = logging.getLogger("loraplex")


class NameTakenError(AdapterError):
    """Something that an upload must not replace is in the place of its name."""


def path_problem(name: str) -> str | None:
    """Return why this name cannot be an upload's path in the folder, or None if it can."""
    parts = name.split("/")
    if len(parts) > MAX_DEPTH:
        return f"A name has at most {MAX_DEPTH} parts between slashes. Shorten it."
    for part in parts:
        # A subfolder with the name of an adapter's file would make its parent look like an adapter.
        if not is_subfolder_name(part) or part in FILES or "\\" in part:
            return (
                f"{part[:64]!r} cannot be a part of a name. A part is not empty, does not begin "
                "with a dot, has no backslash, and is not named like an adapter's or a system's "
                "files. Rename the adapter."
            )
        if len(os.fsencode(part)) > _MAX_PART_BYTES:
            return f"A part of a name has at most {_MAX_PART_BYTES} bytes. Shorten it."
    return None


class UploadFolder:
    """Every name that is given to a method must have passed `path_problem`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def prepare(self) -> None:
        """Clear away what killed servers left in the folder, and try to write there."""
        for folder in list(self.root.glob(f"{_DELETED}*")):
            shutil.rmtree(folder, ignore_errors=True)
        with self.locked():
            for folder in list(self.root.glob(f"{PREFIX}*")):
                try:
                    Staging(folder).discard()
                except (BlockingIOError, FileNotFoundError):
                    continue  # Another server is using it, or has just finished with it.
                except OSError as error:
                    log.warning("Cannot clear away the unfinished upload %s: %s", folder, error)
        try:
            self.stage(0).discard()
        except OSError as error:
            # A full disk stops uploads, but must not keep the old ones from being served.
            if not is_full(error):
                raise

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lock_file(self.root / ".lock", wait=True):
            yield

    def stage(self, expected_bytes: int) -> Staging:
        """Return an empty staging folder, which the caller must discard."""
        if expected_bytes > shutil.disk_usage(self.root).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Without the lock, a server that starts could clear it away before it has its own.
        with self.locked():
            return Staging.create(self.root)

    def check_place(self, name: str) -> None:
        """Raise `NameTakenError` unless the name is free, or is an upload that can be replaced."""
        for above in reversed(Path(name).parents[:-1]):
            folder = self.root / above
            if _is_link_or_file(folder):
                raise _not_an_upload(str(above))
            if is_file(folder / PEFT_CONFIG):
                raise NameTakenError(
                    f"{str(above)!r} is an adapter, so no upload can lie below it. "
                    "Choose another name, or delete that adapter."
                )
        folder = self.root / name
        if _is_link_or_file(folder):
            raise _not_an_upload(name)
        if any(any(folder.glob("*/" * depth + PEFT_CONFIG)) for depth in range(1, MAX_DEPTH)):
            raise NameTakenError(
                f"There are adapters below {name!r}, so it cannot be one itself. "
                f"Choose another name, such as {name + '/final'!r}."
            )
        if folder.exists() and any(folder.iterdir()) and not is_file(folder / PEFT_CONFIG):
            raise _not_an_upload(name)

    def holds(self, name: str) -> bool:
        """Return whether the name is that of an upload."""
        try:
            self.check_place(name)
        except NameTakenError:
            return False
        return is_file(self.root / name / PEFT_CONFIG)

    def delete(self, name: str) -> bool:
        """Delete an upload and the parents that it leaves empty. Return False if there is none."""
        with self.locked():
            if not self.holds(name):
                return False
            folder = self.root / name
            while folder.parent != self.root and list(folder.parent.iterdir()) == [folder]:
                folder = folder.parent
            # A rename needs no free space, so this also works on a full disk.
            hidden = self.root / f"{_DELETED}{secrets.token_hex(8)}"
            folder.rename(hidden)
        shutil.rmtree(hidden, ignore_errors=True)
        return True

    def sizes(self, group: str) -> dict[str, int]:
        """Return the bytes of each upload whose name begins with `group/`."""
        sizes = {}
        for folder, subfolders, files in os.walk(self.root / group):
            if PEFT_CONFIG in files:
                subfolders.clear()
                sizes[str(Path(folder).relative_to(self.root))] = _bytes_in(folder)
        return sizes


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _is_link_or_file(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and not path.is_dir())


def _bytes_in(top: str) -> int:
    size = 0
    for folder, _, files in os.walk(top):
        for file in files:
            try:
                size += Path(folder, file).lstat().st_size
            except FileNotFoundError:
                continue  # The upload has just been replaced or deleted.
    return size


def _not_an_upload(name: str) -> NameTakenError:
    return NameTakenError(
        f"In --upload-dir, {name!r} is something that no upload made. Choose another name."
    )
