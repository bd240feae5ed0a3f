"""This module runs blocking looks at the disk for an event loop. Any of them may hang for ever.

Each look has a thread to itself, so a folder that hangs holds up only those who ask about it.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from adapters.errors import AdapterUnavailableError
from adapters.sources.faults import FaultLog, unavailable

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

StartThread = Callable[[Callable[[], Any]], Future[Any]]
"""It starts the work at once, in a thread that does not keep the process from exiting."""

SLOW_SECONDS = 1.0
"""Work that covers many folders goes on without one that takes longer than this."""
MAX_THREADS = 512
_STALLS = 2
"""A survey ends after this many slow places. The next one passes over them."""


@dataclass
class _Line:
    """The looks at one place take turns, so that a place that hangs gathers few threads."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    running: int = 0


class Disk:
    def __init__(self, start_thread: StartThread, timeout: float) -> None:
        self.faults = FaultLog()
        self._start_thread = start_thread
        self.timeout = timeout
        self._free_threads = asyncio.Semaphore(MAX_THREADS)
        self._running: set[asyncio.Future[Any]] = set()
        self._lines: WeakValueDictionary[Hashable, _Line] = WeakValueDictionary()
        # These are the places at which a survey's thread is still stuck.
        self._stuck: set[Hashable] = set()

    def close(self) -> None:
        for look in self._running:
            look.cancel()

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Raise `AdapterUnavailableError` if the block outlasts the timeout."""
        try:
            async with asyncio.timeout(self.timeout):
                yield
        except TimeoutError:
            raise self.timed_out() from None

    def timed_out(self) -> AdapterUnavailableError:
        return unavailable(f"no answer within the {self.timeout:g} s of --adapter-read-timeout")

    async def look(self, place: Hashable, work: Callable[[], T]) -> T:
        """Run `work` under the deadline, after any earlier look at the same place."""
        line = self._lines.setdefault(place, _Line())
        async with self.deadline():
            await line.turn.acquire()
            try:
                look = await self._start(work)
            except BaseException:
                line.turn.release()
                raise
            self._pass_turn_after(look, line)
            return await asyncio.shield(look)

    async def survey(self, places: Iterable[K], work: Callable[[K], T]) -> dict[K, T]:
        """Run `work` on many places in one thread. Those that hang or fail are left out."""
        queue = deque(place for place in places if place not in self._stuck)
        found: dict[K, T] = {}
        for _ in range(_STALLS):
            if not queue or self._free_threads.locked():
                break
            surveyor = _Surveyor(queue, work, found, self.faults)
            look = await self._start(surveyor.run)
            while not look.done() and (patience := surveyor.patience) > 0:
                await asyncio.wait([look], timeout=patience)
            if look.done():
                look.result()
            else:
                self._leave_behind(look, surveyor.place)
        return found.copy()

    async def _start(self, work: Callable[[], T]) -> asyncio.Future[T]:
        await self._free_threads.acquire()
        try:
            look: asyncio.Future[T] = asyncio.wrap_future(self._start_thread(work))
        except RuntimeError:
            self._free_threads.release()
            raise unavailable("it cannot start a thread") from None
        self._running.add(look)
        look.add_done_callback(self._ended)
        return look

    def _ended(self, look: asyncio.Future[Any]) -> None:
        self._running.remove(look)
        self._free_threads.release()
        if not look.cancelled():
            look.exception()  # Otherwise asyncio logs the error of a look that nobody waited for.

    def _pass_turn_after(self, look: asyncio.Future[Any], line: _Line) -> None:
        """Let the next look begin when this one ends, or once it seems that it never will.

        The folder may have been repaired by then. The wait doubles with each look that hangs.
        """
        overdue = False

        def give_up() -> None:
            nonlocal overdue
            overdue = True
            line.turn.release()

        def ended(_: object) -> None:
            line.running -= 1
            if not overdue:
                timer.cancel()
                line.turn.release()

        timer = asyncio.get_running_loop().call_later(self.timeout * 2**line.running, give_up)
        line.running += 1
        look.add_done_callback(ended)

    def _leave_behind(self, look: asyncio.Future[Any], place: Hashable) -> None:
        self._stuck.add(place)
        look.add_done_callback(lambda _: self._stuck.discard(place))
        self.faults.note(str(place), unavailable("the disk does not answer"))


class _Surveyor:
    """One thread's part in a survey. If it hangs, another takes the rest of the queue."""

    def __init__(
        self, queue: deque[Any], work: Callable[[Any], Any], found: dict[Any, Any], faults: FaultLog
    ) -> None:
        self.place: Hashable = None
        self._since = time.monotonic()
        self._queue, self._work, self._found, self._faults = queue, work, found, faults

    @property
    def patience(self) -> float:
        """Return the seconds left until the present place counts as slow."""
        return self._since + SLOW_SECONDS - time.monotonic()

    def run(self) -> None:
        while True:
            try:
                self.place, self._since = self._queue.popleft(), time.monotonic()
            except IndexError:
                return
            try:
                self._found[self.place] = self._work(self.place)
            except AdapterUnavailableError as error:
                self._faults.note(str(self.place), error)
