"""This module owns the temporary folder that holds one server's local copies. Its calls block."""

import fcntl
import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX = "loraplex-copies-"


class Scratch:
    """The server holds a lock on its folder, so another can tell when it has been killed."""

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir(), _PREFIX + secrets.token_hex(8))
        self._descriptor: int | None = None

    def create(self) -> None:
        """Create the folder if it is not there, and delete those that killed servers left."""
        if self.path.is_dir():
            return
        self.remove()
        for other in self.path.parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                _remove_if_abandoned(other)
        self.path.mkdir(mode=0o700)
        self._descriptor = os.open(self.path, os.O_RDONLY)
        # On a file system that has no locks, nobody can take the folder for abandoned either.
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def remove(self) -> None:
        if self._descriptor is not None:
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._descriptor)
            self._descriptor = None


def _remove_if_abandoned(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        # An empty folder may be so new that its server has yet to lock it.
        if os.fstat(descriptor).st_uid == os.getuid() and any(folder.iterdir()):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    finally:
        os.close(descriptor)
