"""On small steps that are written here, so that no engine is needed."""

import psutil

from tests.engines.trtllm.check import process, runner
from tests.engines.trtllm.check.steps.dead_worker import has_ended
from tests.support.server import eventually

HANGS = """
import pathlib, signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path(__file__).with_name("pid").write_text(str(worker.pid))
time.sleep(600)
"""


def run(folder, seconds, **sources):
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    steps = {name: folder / f"{name}.py" for name in sources}
    return runner.run_steps(steps, runner.step_variables(None, None), folder, seconds)


def test_no_step_stops_the_next_and_only_one_that_passes_is_ok(tmp_path):
    fails, crashes, skips, passes = run(
        tmp_path,
        60,
        fails="def test_sum(): assert 1 + 1 == 3, 'wrong sum'",
        crashes="import os\ndef test_exit(): os._exit(0)",
        skips="import pytest\ndef test_nothing(): pytest.skip()",
        passes="def test_figure(record_property): record_property('speed', '9 tokens/s')",
    )
    assert fails.status == crashes.status == skips.status == "FAILED"
    assert "test_sum: AssertionError: wrong sum" in fails.details[0]
    assert (passes.status, passes.details) == ("ok", ("9 tokens/s",))


def test_a_hung_step_is_stopped_with_all_that_it_started(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.5)
    [hung] = run(tmp_path, 3, hangs=HANGS)
    assert hung.status == "FAILED" and "stopped after 3 s" in hung.summary
    worker = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(worker) or has_ended(psutil.Process(worker)))


def test_the_users_own_settings_do_not_reach_the_steps(monkeypatch):
    monkeypatch.setenv("LORAPLEX_HOST", "0.0.0.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    variables = runner.step_variables(None, None)
    assert "LORAPLEX_HOST" not in variables
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["CONTRACT_ENGINES"]) == ("3", "installed")
