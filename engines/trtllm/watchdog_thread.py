"""This module looks for the executor's failure from a thread, which works if the loop is stuck.

A failure is reported on the event loop, and the server then ends in good order. If the loop does
not take the report, nothing else would ever end the process, so the thread does.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Callable

log = logging.getLogger("loraplex")

LOOK_SECONDS = 0.1
STUCK_SECONDS = 10.0
"""After a failure, the process exits if the event loop does nothing for this long."""


class WatchdogThread:
    def __init__(
        self,
        find_failure: Callable[[], str | None],
        report: Callable[[str], object],
        kill_workers: Callable[[], None],
    ) -> None:
        """Only `report` is called on the loop, and repeatedly from the failure until `stop`."""
        self._find_failure = find_failure
        self._report = report
        self._kill_workers = kill_workers
        self._loop = asyncio.get_running_loop()
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="trtllm-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(LOOK_SECONDS):
            if failure := self._find_failure():
                taken = threading.Event()
                try:
                    self._loop.call_soon_threadsafe(self._report, failure)
                    self._loop.call_soon_threadsafe(taken.set)
                except RuntimeError:  # The loop has been closed.
                    return
                # A program that embeds the engine may run its loop only now and then.
                if not taken.wait(STUCK_SECONDS) and self._loop.is_running():
                    self._exit(failure)

    def _exit(self, failure: str) -> None:
        try:
            # The log may be the very thing that the loop is stuck in.
            message = "%s The event loop is stuck too, so the server exits at once."
            writing = threading.Thread(target=log.error, args=(message, failure), daemon=True)
            writing.start()
            writing.join(1)
            self._kill_workers()
        finally:
            os._exit(1)
