"""Both engines return a `Mailbox` as their `Generation`. They post, and the front end reads."""

import asyncio
from collections.abc import AsyncIterator, Callable

from engines.protocol import Delta, Summary


class Mailbox:
    """A mailbox buffers deltas until they are read, so it holds at most one request's output."""

    def __init__(self, stop: Callable[[int], None], cancel: Callable[[], None]) -> None:
        self.summary = Summary()
        self._stop = stop
        self._cancel = cancel
        self._deltas: list[Delta] = []
        self._error: Exception | None = None
        self._ended = False
        self._news: asyncio.Future[None] | None = None
        """The reader waits for this. An `asyncio.Event` would cost far more for each token."""

    def post(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._wake_reader()

    def finish(self, summary: Summary) -> None:
        self.summary = summary
        self._end()

    def fail(self, error: Exception) -> None:
        if not self._ended:
            self._error = error
            self._end()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        loop = asyncio.get_running_loop()
        while self._deltas or not self._ended:
            if self._deltas:
                deltas, self._deltas = self._deltas, []
                yield deltas
            else:
                self._news = loop.create_future()
                await self._news
        if self._error:
            raise self._error

    def stop(self, choice: int) -> None:
        if not self._ended:
            self._stop(choice)

    def close(self) -> None:
        if not self._ended:
            self._end()
            self._cancel()

    def _end(self) -> None:
        self._ended = True
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)
