"""This module accepts connections, and keeps them from using up the file descriptors.

The event loop's own server accepts without bound, and says nothing when it runs out.
"""

import asyncio
import logging
import math
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from app.api import limits
from app.errors import ApiError
from app.runtime.connection import Connection, Owner, Phase

RESERVED_FILES = 96
"""Connections leave this many descriptors for adapters' files, pipes and the log."""
SPARE_CONNECTIONS = 32
"""This many connections are never given to long requests, so that /health and 503s get through."""

_BACKLOG = 2048
_ACCEPTS_PER_TURN = 64
_GRACE_SECONDS = 0.25
"""A connection has this long to send its request before it can be made to give way."""
_RETRY_SECONDS = 0.02
_WARNING_SECONDS = 10

log = logging.getLogger("loraplex")


def raise_file_limit() -> None:
    """Raise the soft limit on open files, which is usually 1,024, to the hard one."""
    before, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS refuses its own hard limit when that is infinite.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if _file_limit() != before:
        log.info("Raised the limit on open files from %d to %d", before, _file_limit())


def max_requests() -> int:
    """Return how many requests can be answered at once, with one descriptor each."""
    return _max_connections() - min(SPARE_CONNECTIONS, _file_limit() // 8)


def _max_connections() -> int:
    return _file_limit() - min(RESERVED_FILES, _file_limit() // 2)


def _file_limit() -> int:
    """Return the current limit. An operator can change it with `prlimit` while the server runs."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Acceptor:
    """When descriptors run short, idle connections give way, and then half-sent requests.

    A connection whose TLS handshake has not ended counts as idle.
    """

    def __init__(
        self,
        listener: socket.socket,
        connect: Callable[[Owner], Connection],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener = listener
        self._connect = connect
        self._tls = tls
        self._opening: dict[asyncio.Task[None], float] = {}
        """These open an accepted socket. Each has the time at which it began, oldest first."""
        self._phases: dict[Phase, OrderedDict[Connection, float]] = {
            "idle": OrderedDict(),
            "receiving": OrderedDict(),
            "answering": OrderedDict(),
        }
        """Each phase has its connections with the time that they entered it, oldest first."""
        self._retry: asyncio.TimerHandle | None = None
        self._warned = -math.inf

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._listener.listen(_BACKLOG)
        self._resume()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for opening in self._opening:
            opening.cancel()

    def moved(self, connection: Connection, phase: Phase | None) -> None:
        for connections in self._phases.values():
            connections.pop(connection, None)
        if phase:
            self._phases[phase][connection] = time.monotonic()

    def refusal(self) -> ApiError | None:
        if len(self._phases["answering"]) < max_requests():
            return None
        self._warn("new requests get 503")
        return _overloaded()

    def _accept(self) -> None:
        room = _max_connections() - len(self._opening) - sum(map(len, self._phases.values()))
        if room <= 0:
            # A descriptor is free only in a later turn, when this is called again.
            if not self._close_some():
                self._pause()
            return
        for _ in range(min(room, _ACCEPTS_PER_TURN)):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._warn(f"a connection cannot be accepted ({error.strerror})")
                self._close_one()
                self._pause()
                return
            opening = self._loop.create_task(self._open(accepted))
            self._opening[opening] = time.monotonic()
            opening.add_done_callback(self._opening.pop)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await self._loop.connect_accepted_socket(
                lambda: self._connect(self), accepted, **self._tls_options()
            )
        except OSError as error:
            # The client has already gone, or its handshake has failed or taken too long.
            log.debug("A connection could not be opened: %r", error)
            accepted.close()

    def _tls_options(self) -> dict[str, Any]:
        """Return the arguments that give a TLS connection the deadlines of a plain one."""
        if self._tls is None:
            return {}
        return {
            "ssl": self._tls,
            "ssl_handshake_timeout": limits.REQUEST_SECONDS,
            # A connection that is closing may still have the end of an answer to send.
            "ssl_shutdown_timeout": limits.STALLED_READER_SECONDS,
        }

    def _close_some(self) -> bool:
        """Make room for a turn's accepts. One at a time would take seconds on a busy event loop."""
        wanted = min(_ACCEPTS_PER_TURN, _max_connections() // 8)
        if self._end_handshakes(wanted):
            return True
        now, idle = time.monotonic(), self._phases["idle"]
        oldest = [each for each in islice(idle, wanted) if now - idle[each] > _GRACE_SECONDS]
        if not oldest:
            return self._close_one()
        self._warn("idle connections are being closed")
        for connection in oldest:
            connection.give_way(_overloaded())
        return True

    def _end_handshakes(self, wanted: int) -> bool:
        """Drop the oldest clients that are slow to shake hands, and return whether any were."""
        if self._tls is None:
            return False
        now, opening = time.monotonic(), self._opening
        oldest = [each for each in islice(opening, wanted) if now - opening[each] > _GRACE_SECONDS]
        for handshake in oldest:
            self._warn("unfinished TLS handshakes are being ended")
            handshake.cancel()
        return bool(oldest)

    def _close_one(self) -> bool:
        """Close the connection that has kept the server waiting longest, if there is one."""
        for connections in self._phases["idle"], self._phases["receiving"]:
            oldest = next(iter(connections), None)
            if oldest and time.monotonic() - connections[oldest] > _GRACE_SECONDS:
                self._warn("idle and half-sent connections are being closed")
                oldest.give_way(_overloaded())
                return True
        return False

    def _pause(self) -> None:
        """Leave new connections in the kernel's queue for a moment."""
        self._loop.remove_reader(self._listener)
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _warn(self, consequence: str) -> None:
        if time.monotonic() - self._warned > _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "Running out of file descriptors, so %s. The limit on open files is %d: raise "
                "it with `ulimit -n`, or add replicas.",
                consequence,
                _file_limit(),
            )


def _overloaded() -> ApiError:
    return ApiError(
        "The server has too many open connections. Retry shortly.",
        status=503,
        code="server_overloaded",
        headers={"Retry-After": "1"},
    )
