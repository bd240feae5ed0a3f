"""This module runs the reads of adapters on threads, under a deadline.

A thread cannot be killed. So a read that may be hung gives up its turn, and stays on record until
it returns: asking for its adapter again never starts a second thread.
"""

import asyncio
import shutil
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from adapters.errors import AdapterUnavailableError
from adapters.identity import AdapterRef
from engines.readers import Readers
from engines.trtllm.capacity import Capacity
from engines.trtllm.normalise import Normalised, write_normalised

READERS = 4
"""This many adapters are read at once. A copy that waits for room still counts as one."""
SLOW_SECONDS = 1.0
"""A read that has taken this long may be hung, so the next one starts beside it."""
MAX_READS = 16
"""This bounds the reads within their deadline, the slow ones included, and so their memory."""
MAX_THREADS = 64
"""A read that is past its deadline keeps its thread. With this many in use, reads are refused."""
MIX_READS = 2
"""Of the reads within their deadline, this many may be of mixes, so named adapters have turns."""
MIX_THREADS = 16
"""A hung folder hangs every mix that it is part of, so mixes may hold only this many threads."""


@dataclass(eq=False)
class _Read:
    result: asyncio.Future[Normalised]
    folder: Path
    deadline: float
    held: list[asyncio.Semaphore]
    is_mix: bool
    wanted: bool = True

    def release(self, *semaphores: asyncio.Semaphore) -> None:
        for semaphore in semaphores:
            if semaphore in self.held:
                self.held.remove(semaphore)
                semaphore.release()


class Reads:
    def __init__(self, capacity: Capacity, folder: Path, timeout: float) -> None:
        self._capacity = capacity
        self._folder = folder
        self._timeout = timeout
        self._threads = Readers("trtllm-reader")
        self._turns = asyncio.Semaphore(READERS)
        self._under_way = asyncio.Semaphore(MAX_READS)
        self._mix_turns = asyncio.Semaphore(MIX_READS)
        self._reads: dict[str, _Read] = {}

    @asynccontextmanager
    async def read(self, ref: AdapterRef) -> AsyncIterator[tuple[Normalised, Path]]:
        """Yield a normalised copy and its scratch folder, which is deleted unless it is moved.

        Only one caller at a time may ask for a version.
        """
        read = self._reads.get(ref.version) or await self._start(ref)
        read.wanted = True
        try:
            await asyncio.wait([read.result], timeout=read.deadline - time.monotonic())
            if not read.result.done():
                raise AdapterUnavailableError(
                    f"Reading the adapter's files has taken more than {self._timeout:g} s. Try "
                    "again, check the disk that holds them, or raise --adapter-read-timeout."
                )
            yield read.result.result(), read.folder
        finally:
            read.wanted = False
            self._tidy(ref.version, read)

    async def _start(self, ref: AdapterRef) -> _Read:
        folder = scratch_in(self._folder)
        semaphores = [self._turns, self._under_way]
        if ref.parts:
            semaphores.insert(0, self._mix_turns)
        async with AsyncExitStack() as held:
            for semaphore in semaphores:
                await held.enter_async_context(semaphore)
            self._check_threads(ref)
            thread = self._threads.start(partial(write_normalised, ref, folder, self._capacity))
            held.pop_all()
        deadline = time.monotonic() + self._timeout
        read = _Read(asyncio.wrap_future(thread), folder, deadline, semaphores, bool(ref.parts))
        self._reads[ref.version] = read
        loop = asyncio.get_running_loop()
        slow = loop.call_later(SLOW_SECONDS, read.release, self._turns)
        late = loop.call_later(self._timeout, read.release, self._under_way, self._mix_turns)

        def on_done(_: object) -> None:
            slow.cancel()
            late.cancel()
            self._tidy(ref.version, read)

        read.result.add_done_callback(on_done)
        return read

    def _check_threads(self, ref: AdapterRef) -> None:
        mixes = sum(read.is_mix for read in self._reads.values())
        if len(self._reads) >= MAX_THREADS or (ref.parts and mixes >= MIX_THREADS):
            raise AdapterUnavailableError(
                f"{len(self._reads)} reads of other adapters have not ended. Try again, or check "
                "the disk that holds the adapters."
            )

    def _tidy(self, version: str, read: _Read) -> None:
        if read.result.done() and not read.wanted and self._reads.get(version) is read:
            del self._reads[version]
            read.result.exception()  # Otherwise asyncio logs the error of an abandoned read.
            read.release(*read.held)
            delete(read.folder)


def scratch_in(folder: Path) -> Path:
    return folder / f"scratch-{uuid.uuid4().hex}"


def delete(folder: Path) -> None:
    asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, folder, True)
