"""This module holds new requests back while a trainer swaps its policy.

The engine knows nothing of a pause. A running request keeps the version of the adapter that it
began with, so it can go on, and the engine's watchdog never sees work without progress.
"""

import asyncio
import logging
from collections.abc import Callable

_POLL_SECONDS = 0.02

log = logging.getLogger("loraplex")


class Pause:
    """Between `begin` and `end`, admitted requests wait here instead of entering the engine."""

    def __init__(self) -> None:
        self.held = 0
        """This many requests are waiting for the pause to end."""
        self._over = asyncio.Event()
        self._over.set()
        self._lapse: asyncio.TimerHandle | None = None

    @property
    def active(self) -> bool:
        return not self._over.is_set()

    def begin(self, seconds: float) -> None:
        """Begin a pause, or renew it. It lapses after `seconds`, in case its trainer has died."""
        if self._lapse:
            self._lapse.cancel()
        self._lapse = asyncio.get_running_loop().call_later(seconds, self._give_up, seconds)
        self._over.clear()

    def end(self) -> None:
        if self._lapse:
            self._lapse.cancel()
        self._over.set()

    async def wait(self) -> bool:
        """Hold a request until there is no pause. Return whether there was one."""
        if not self.active:
            return False
        self.held += 1
        try:
            await self._over.wait()
        finally:
            self.held -= 1
        return True

    async def outlast(self, in_flight: Callable[[], int], seconds: float) -> None:
        """Keep renewing the pause until it holds every request in flight, or until it is ended."""
        while self.active and in_flight() > self.held:
            self.begin(seconds)
            await asyncio.sleep(_POLL_SECONDS)

    def _give_up(self, seconds: float) -> None:
        log.warning(
            "Resuming, since no POST /resume came within the %g s of --stall-timeout", seconds
        )
        self.end()
