"""This module sends an answer's bytes, and notices when its client lags or has stopped reading."""

import asyncio
from collections.abc import Callable

from starlette.types import Receive, Send

from app.api import limits

_LAG_SECONDS = 0.05
"""A stream whose events take longer than this to send is lagging behind the engine."""


class Sender:
    """The sender expires `timeout` when the client has left, or takes no bytes for too long.

    One timer serves many sends, because a timer for each would cost more than writing the token.
    """

    def __init__(self, send: Send, direct_send: Send, timeout: asyncio.Timeout) -> None:
        """`direct_send` skips the middleware, which needs to see only the start of a 200."""
        self.on_lag: Callable[[], None] | None = None
        """If the caller sets this, it is called when a send has been waiting for a while."""
        self._send = send
        self._direct_send = direct_send
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._sending_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, body: bytes, *, more: bool = True) -> None:
        """Send a part of the body. This waits only while the socket is full."""
        self._sending_since = self._loop.time()
        self._timer = self._timer or self._loop.call_later(_LAG_SECONDS, self._check)
        try:
            await self._direct_send({"type": "http.response.body", "body": body, "more_body": more})
        finally:
            self._sending_since = None

    async def watch_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._expire()

    def close(self) -> None:
        """Stop the timer, which would keep the ended request in memory until it fires."""
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer = None
        if self._sending_since is None:
            return
        waited = self._loop.time() - self._sending_since
        if waited >= limits.STALLED_READER_SECONDS:
            return self._expire()
        if waited >= _LAG_SECONDS and self.on_lag:
            self.on_lag()
        # The longer a send has waited, the less often it is checked.
        delay = min(waited, limits.STALLED_READER_SECONDS - waited)
        self._timer = self._loop.call_later(max(delay, _LAG_SECONDS), self._check)

    def _expire(self) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(0)
