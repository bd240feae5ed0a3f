"""When an MPI worker dies, requests fail and the server exits. Neither hangs."""

import time
from contextlib import suppress

import openai
import psutil
import pytest

from tests.engines.trtllm.check.steps import serving
from tests.support.server import eventually

PATIENCE = 60


def kill_a_worker(server):
    """Only what lies below this server is looked at, so no other server's worker can be hit."""
    below = psutil.Process(server.process.pid).children(recursive=True)
    workers = [process for process in below if "mpi4py.futures.server" in process.cmdline()]
    assert workers, "the server has no MPI worker below it"
    workers[-1].kill()
    return below


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("moment", ["in a stream", "before a request"])
def test_the_server_exits(model, moment, record_property):
    def stream():
        return serving.complete(server, max_tokens=30_000, stream=True, timeout=PATIENCE)

    with serving.serve(model) as server:
        serving.complete(server)
        if moment == "in a stream":
            next(running := stream())
        below, killed = kill_a_worker(server), time.monotonic()
        with pytest.raises(openai.APIError):
            list(running if moment == "in a stream" else stream())
        assert time.monotonic() - killed < PATIENCE, "the request hung"
        assert server.process.wait(PATIENCE) != 0
        seconds = time.monotonic() - killed
        eventually(lambda: all(map(has_ended, below)))
    record_property("exit", f"killed {moment}: the server exited after {seconds:.1f} s")
