"""Threads for file work that may never return, such as a read from a dead network mount.

`ThreadPoolExecutor` does not suit that work: a few hung calls use up its threads, and it joins
them at exit. Here every call starts at once on a daemon thread, so the caller bounds their number.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_IDLE_THREADS = 2
"""This many threads stay for later calls, since a new one must set torch's own threads up again."""


class Readers:
    def __init__(self, name: str = "reader") -> None:
        self._name = name
        self._idle: list[SimpleQueue[Callable[[], None]]] = []
        self._lock = threading.Lock()

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Run `work` now. The future cannot be cancelled, but the caller may abandon it."""
        future = Future[T]()
        future.set_running_or_notify_cancel()
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(
                target=self._serve, args=(inbox,), name=self._name, daemon=True
            ).start()
        inbox.put(partial(_run, work, future))
        return future

    def _serve(self, inbox: SimpleQueue[Callable[[], None]]) -> None:
        while True:
            inbox.get()()
            with self._lock:
                if len(self._idle) >= _IDLE_THREADS:
                    return
                self._idle.append(inbox)


def _run(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
