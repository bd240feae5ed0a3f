import subprocess
import sys

import pytest

from tests.support.server import ROOT

PROGRAM = """
import asyncio, logging, sys, threading
from engines.trtllm import watchdog_thread

async def main():
    watchdog_thread.STUCK_SECONDS = 0.5
    reported = asyncio.Event()
    thread = watchdog_thread.WatchdogThread(
        lambda: "A worker died.", lambda _: reported.set(), lambda: print("killed", flush=True)
    )
    thread.start()
    if sys.argv[1] == "after the report":
        await reported.wait()
    if sys.argv[1] == "in the log":
        logging.lastResort.acquire()
    threading.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize("stuck", ["before the report", "after the report", "in the log"])
def test_a_failure_ends_a_process_whose_loop_is_stuck(stuck):
    command = [sys.executable, "-c", PROGRAM, stuck]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (1, "killed\n")
    assert ("A worker died. The event loop is stuck" in ended.stderr) == (stuck != "in the log")
