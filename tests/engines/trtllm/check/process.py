"""Runs a command under a deadline, and leaves none of its processes behind."""

import signal
import subprocess
import time
from contextlib import suppress

import psutil

from tests.engines.trtllm.check import ROOT

GRACE_SECONDS = 15


def run(command, variables, log, seconds):
    """Return the exit status, or None if the deadline passed."""
    with log.open("wb") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = psutil.Popen(command, cwd=ROOT, env=variables, start_new_session=True, **streams)
    # MPI's workers leave the process group and can outlive their parent, so they are noted while
    # they are still below it. They would otherwise hold the GPU during the later steps.
    family = {process}

    def wait(seconds):
        deadline = time.monotonic() + seconds
        while process.poll() is None and time.monotonic() < deadline:
            family.update(process.children(recursive=True))
            time.sleep(0.2)
        return process.poll()

    try:
        return wait(seconds)
    finally:
        try:
            if process.poll() is None:
                process.send_signal(signal.SIGINT)  # pytest then writes what it has so far.
                wait(GRACE_SECONDS)
        finally:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
