"""This module gives freed memory back to the system, for the front end and the engine's process.

glibc keeps freed pages that lie below a live allocation. After a burst of large requests or
answers, those add up to hundreds of megabytes.
"""

import ctypes


def trim_heap() -> None:
    """This call blocks, without the GIL. With another C library than glibc, it does nothing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
