import subprocess
import sys
import threading

import pytest

from engines.readers import Readers
from tests.support.server import ROOT


def test_hung_calls_hold_no_other_call_and_their_threads_end_with_them():
    readers, release = Readers("test-reader"), threading.Event()
    hung = [readers.start(release.wait) for _ in range(20)]
    assert readers.start(lambda: 7).result(timeout=30) == 7
    with pytest.raises(ZeroDivisionError):
        readers.start(lambda: 1 / 0).result(timeout=30)
    threads = [thread for thread in threading.enumerate() if thread.name == "test-reader"]
    release.set()
    assert all(future.result(timeout=30) for future in hung)
    for _ in range(3000):
        if sum(thread.is_alive() for thread in threads) <= 2:
            break
        threading.Event().wait(0.01)
    assert sum(thread.is_alive() for thread in threads) == 2


def test_a_hung_call_does_not_keep_the_process_alive():
    code = "import time, engines.readers as r; r.Readers().start(lambda: time.sleep(600))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=60).returncode == 0
