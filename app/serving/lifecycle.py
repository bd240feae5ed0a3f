"""This module tracks the server's state from start to exit, and counts its open requests."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from app.errors import ApiError
from app.serving.pause import Pause

State = Literal["starting", "ready", "draining", "stopping", "failed"]


class Lifecycle:
    """While `draining`, the server fails /health but takes requests.

    While `stopping` it takes none. A paused server is still `ready`, since it is healthy.
    """

    def __init__(self) -> None:
        self.state: State = "starting"
        self.closed = False
        """This is true once the server itself has begun to end the requests that are left."""
        self.open_requests = 0
        self.pause = Pause()
        self._idle = asyncio.Event()
        self._idle.set()

    def enter(self, state: State) -> None:
        """Change the state, unless it is `failed`, which is final."""
        if self.state != "failed":
            self.state = state
        # A drain must not wait for a trainer, whose /resume it would soon refuse.
        self.pause.end()

    def refusal(self) -> ApiError | None:
        """Return the error for a request that arrives now, or None if it can be served."""
        match self.state:
            case "ready" | "draining":
                return None
            case "starting":
                message = "The server is still starting. Retry once /health answers 200."
            case "stopping":
                message = "The server is shutting down. Retry on another replica."
            case "failed":
                message = "The engine has failed and the server is exiting; its log has the cause."
        return ApiError(
            message, status=503, code=f"server_{self.state}", headers={"Retry-After": "1"}
        )

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Count a request as open during the block, so that a drain waits for it."""
        self.open_requests += 1
        self._idle.clear()
        try:
            yield
        finally:
            self.open_requests -= 1
            if not self.open_requests:
                self._idle.set()

    async def idle(self) -> None:
        """Wait until no request is open."""
        await self._idle.wait()
