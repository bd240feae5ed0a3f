"""This module gives freed memory back to the system.

glibc keeps freed pages that lie below a live allocation. After a burst of large bodies or answers,
those add up to hundreds of megabytes.
"""

import asyncio
import ctypes

_TRIM_SECONDS = 5


async def trim_periodically() -> None:
    """Run until cancelled. With another C library than glibc, return at once."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            await asyncio.to_thread(trim, 0)
