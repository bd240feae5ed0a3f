"""Keeps long text work off the event loop, and short work free of the hop to a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Apart from the loop's own pool, so that huge prompts never delay a look at an adapter's folder.
_POOL = ThreadPoolExecutor(4, thread_name_prefix="text")


async def offload(work: Callable[[], T], *, when: bool = True) -> T:
    return await asyncio.get_running_loop().run_in_executor(_POOL, work) if when else work()
