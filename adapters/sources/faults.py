"""This module tells a passing fault of the server or its disk from a fault in an adapter's files.

Code that handles an error from the disk calls `raise_if_passing` first. What is left can then be
held against the adapter, or taken to mean that a file is absent.
"""

import errno
import logging
import math
import os
import stat
import time
from pathlib import Path

from adapters.errors import AdapterUnavailableError

log = logging.getLogger("loraplex")

_QUIET_SECONDS = 10
_PASSING = frozenset(
    {
        # The process or the machine has run out of something.
        *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ENOLCK),
        # The disk failed, or was busy.
        *(errno.EIO, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ENODEV),
        # A file server or a FUSE daemon is out of reach.
        *(errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH),
        *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET),
        *(errno.ENETDOWN, errno.ENETUNREACH),
    }
)


class FaultLog:
    """Logs passing faults. They come in floods, so each cause is logged once in a while."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    def note(self, subject: str, error: AdapterUnavailableError) -> None:
        now, cause = time.monotonic(), str(error)
        if now - self._logged_at.get(cause, -math.inf) >= _QUIET_SECONDS:
            recent = self._logged_at.copy().items()
            self._logged_at = {c: at for c, at in recent if now - at < _QUIET_SECONDS} | {
                cause: now
            }
            log.warning("Reading %r failed: %s", subject[:300], cause)


def raise_if_passing(error: BaseException) -> None:
    """Raise `AdapterUnavailableError` if the same read may well succeed later."""
    if isinstance(error, OSError) and error.errno and error.errno in _PASSING:
        remedy = ""
        if error.errno == errno.EMFILE:
            remedy = " If it recurs, raise the server's limit on open files (ulimit -n)."
        raise unavailable(os.strerror(error.errno), remedy) from None
    # torch reports a failed allocation as a RuntimeError, on the CPU and on a GPU.
    words = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or "allocate memory" in words or "out of memory" in words:
        raise unavailable("it is out of memory") from None


def unavailable(cause: str, remedy: str = "") -> AdapterUnavailableError:
    return AdapterUnavailableError(
        f"The server cannot read the adapter's files just now ({cause}). Try again.{remedy}"
    )


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_folder(path: str | Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def is_link(path: Path) -> bool:
    return stat.S_ISLNK(_mode(path, follow=False))


def _mode(path: str | Path, *, follow: bool = True) -> int:
    """Return 0 for a path that names nothing. `os.path.isdir` would hide a passing fault too."""
    try:
        # A Path for each of many links would cost more.
        return os.stat(path, follow_symlinks=follow).st_mode  # noqa: PTH116
    except (OSError, ValueError) as error:
        raise_if_passing(error)
        return 0
