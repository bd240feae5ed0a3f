"""Files that hang whoever opens them, and a process that has no descriptors left."""

import fcntl
import os
import resource
import signal
from contextlib import contextmanager, suppress


@contextmanager
def hanging(*files):
    """Hold a lease on each file. Opening it blocks until the block ends, for up to 45 seconds."""
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)  # The kernel asks the holder to let go.
    descriptors = [os.open(file, os.O_RDONLY) for file in files]
    try:
        for descriptor in descriptors:
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: sum(map(_is_awaited, descriptors))
    finally:
        for descriptor in descriptors:
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(descriptor)
        signal.signal(signal.SIGIO, before)


def _is_awaited(descriptor):
    return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_WRLCK


@contextmanager
def no_descriptors(pid=0, limit=0):
    """The process keeps the files that it has open, and can open no more."""
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, hard))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (soft, hard))
