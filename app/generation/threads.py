"""Long text work runs in a thread, so that it does not stall the event loop.

Requests of each size have a lane of their own threads, so a small one never waits for a large one.
"""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_SMALL_BYTES = 16 * 2**10
# Tokenizing takes about 100 bytes a character, so the largest bodies have the fewest threads.
_LANES = {
    _SMALL_BYTES: ThreadPoolExecutor(4, thread_name_prefix="text-small"),
    128 * 2**10: ThreadPoolExecutor(4, thread_name_prefix="text-medium"),
    2**20: ThreadPoolExecutor(3, thread_name_prefix="text-large"),
    math.inf: ThreadPoolExecutor(1, thread_name_prefix="text-huge"),
}
"""Each lane takes the requests whose bodies have at most this many bytes."""
_ANSWERS = ThreadPoolExecutor(1, thread_name_prefix="answers")
"""Writing JSON holds the GIL, so a second thread would gain nothing."""

_body_bytes = ContextVar("body_bytes", default=0)


def choose_lane(body_bytes: int) -> None:
    """Send the current request's later calls of `offload` to the lane for this size of body."""
    _body_bytes.set(body_bytes)


def is_large_request() -> bool:
    """Return whether one pass over the current request's body could take a millisecond."""
    return _body_bytes.get() > _SMALL_BYTES


async def offload(work: Callable[[], T], *, when: bool = True) -> T:
    """Run `work` in a thread if `when` is true. Otherwise run it here, which is faster if short."""
    if not when:
        return work()
    lane = next(lane for most, lane in _LANES.items() if _body_bytes.get() <= most)
    return await asyncio.get_running_loop().run_in_executor(lane, work)


async def offload_piece(work: Callable[[], T]) -> T:
    """Write one short piece of a large answer in a thread. Large answers take turns there."""
    return await asyncio.get_running_loop().run_in_executor(_ANSWERS, work)
