"""This module runs the serving process: it binds the port, handles signals, drains and exits."""

import asyncio
import errno
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
import uvloop

from adapters.errors import LoraplexError
from app.runtime.acceptor import Acceptor, raise_file_limit
from app.runtime.connection import Connection, Owner
from app.runtime.summary import summarize
from app.runtime.tls import load_tls
from app.server import Server
from engines.heap import trim_heap
from engines.protocol import Engine

FAILURE_NOTICE = 2.0
"""/health reports a dead engine for this many seconds before the process exits."""
CLOSE_TIMEOUT = 30.0
"""The engine has this many seconds to close."""
EXIT_GRACE = 2.0
"""The interpreter has this many seconds to exit before threads stuck in I/O are abandoned."""
_TRIM_SECONDS = 5

log = logging.getLogger("loraplex")


def run(server: Server) -> int:
    """Serve, and return the exit status: 0 after a signal, 1 after a failure that was logged."""
    try:
        tls = load_tls(server.settings.ssl_certfile, server.settings.ssl_keyfile)
        listener = _bind(server.settings.host, server.settings.port)
    except LoraplexError as error:
        _report(error)
        return 1
    raise_file_limit()
    gc.set_threshold(10_000)
    # While a thread does text work, the event loop waits this long for the GIL at every event.
    sys.setswitchinterval(0.0005)
    return uvloop.run(_Process(server, listener, tls).run())


class HttpServer(uvicorn.Server):
    """This uvicorn server leaves accepting to an `Acceptor`, and signals to `_Process`.

    uvicorn would close the port at the first signal, while a load balancer still sends requests to
    it.
    """

    def __init__(
        self, app: Any, listener: socket.socket, keep_alive: int, tls: ssl.SSLContext | None = None
    ) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=keep_alive,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._acceptor = Acceptor(listener, self._connect, tls)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._acceptor.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        await super().shutdown()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def _connect(self, owner: Owner) -> Connection:
        return Connection(owner, config=self.config, server_state=self.server_state, app_state={})


class _Process:
    def __init__(self, server: Server, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._server = server
        self._listener = listener
        self._tls = tls
        self._drain_delay = server.settings.drain_delay
        self._stop = asyncio.Event()
        self._stop_now = asyncio.Event()

    async def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        http = HttpServer(self._server, self._listener, self._server.settings.keep_alive, self._tls)
        listening = asyncio.create_task(http.serve())
        trimming = asyncio.create_task(_trim_periodically())
        status = 1
        try:
            status = await self._serve()
        except LoraplexError as error:
            _report(error)
        finally:
            _exit_within(CLOSE_TIMEOUT, status)
            trimming.cancel()
            await self._server.close()
            http.should_exit = True
            await listening
            _exit_within(EXIT_GRACE, status)
        if not status:
            log.info("Stopped")
        return status

    def _on_signal(self, number: int) -> None:
        # Ctrl-C comes from a person, so there is no load balancer to wait for.
        if number == signal.SIGINT:
            self._drain_delay = 0
            if self._stop.is_set():
                self._stop_now.set()
        self._stop.set()
        if self._server.lifecycle.state == "ready":
            self._server.lifecycle.enter("draining")

    async def _serve(self) -> int:
        began = time.monotonic()
        starting = asyncio.create_task(self._server.start())
        await _first(starting, self._stop.wait())
        if starting.cancelled():
            return 0
        service = starting.result()
        # Objects from start-up live until exit. Freezing them keeps full garbage collections short,
        # which would otherwise stall every stream.
        gc.collect()
        gc.freeze()
        summary = {"fields": summarize(service, self._listener), "table": True}
        log.info("Ready in %.1f s", time.monotonic() - began, extra=summary)

        failure = asyncio.create_task(self._await_failure(service.engine))
        await _first(failure, self._drain(), self._stop_now.wait())
        if failure.cancelled():
            return 0
        await asyncio.sleep(FAILURE_NOTICE)
        return 1

    async def _await_failure(self, engine: Engine) -> None:
        # Nothing may be awaited between these lines. A client that has received the engine's error
        # must not then get 200 from /health.
        error = await engine.failed()
        self._server.lifecycle.enter("failed")
        _report(error)

    async def _drain(self) -> None:
        await self._stop.wait()
        lifecycle, timeout = self._server.lifecycle, self._server.settings.drain_timeout
        lifecycle.enter("draining")
        log.info("Draining: /health is 503; new requests are accepted for %g s", self._drain_delay)
        await asyncio.sleep(self._drain_delay)
        lifecycle.enter("stopping")
        if lifecycle.open_requests:
            log.info("Waiting up to %g s for requests: %d open", timeout, lifecycle.open_requests)
        try:
            async with asyncio.timeout(timeout):
                await lifecycle.idle()
        except TimeoutError:
            log.warning(
                "Ending requests that outlasted --drain-timeout: %d", lifecycle.open_requests
            )


def _bind(host: str, port: int) -> socket.socket:
    """Bind the port. This precedes all slow work, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = "the port is in use. Stop what holds it, or choose another with --port."
        else:
            problem = f"{error.strerror}. Check --host and --port."
        raise LoraplexError(f"Cannot listen on {host}:{port}: {problem}") from None


async def _trim_periodically() -> None:
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(trim_heap)


def _report(error: LoraplexError) -> None:
    log.error("%s", " ".join(str(error).split()))


async def _first(*work: Awaitable[Any]) -> None:
    """Wait until one of these awaitables is done, then cancel the rest."""
    tasks = [asyncio.ensure_future(item) for item in work]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


def _exit_within(seconds: float, status: int) -> None:
    """Force the process to exit after `seconds`.

    Python otherwise joins every thread at exit, even one that waits for a download or a hung
    device.
    """
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
