"""Runs each step as a pytest process of its own, so that none can stop another."""

import os
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from tests.engines.trtllm.check import ROOT, process
from tests.engines.trtllm.check.outcome import Outcome

FILES = Path(__file__).with_name("steps")
STEPS = {
    "projections": FILES / "projections.py",
    "contract": ROOT / "tests/engines/contract",
    "slots": FILES / "slots.py",
    "long chats": FILES / "long_chats.py",
    "dead worker": FILES / "dead_worker.py",
    "coalescing": FILES / "coalescing.py",
    "bench": FILES / "bench.py",
}
# NVIDIA's containers bring plugins of their own, so only these are loaded.
PYTEST = [sys.executable, "-m", "pytest", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"]
PYTEST += ["-p", "no:cacheprovider", "-o", "junit_family=xunit1", "--verbose", "--tb=short"]


def step_variables(standin_version, model):
    """The user's own settings, such as a key or a public address, must not reach these servers."""
    foreign = ("LORAPLEX_", "VLLM_", "PYTEST_", "TEST_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    direct = "127.0.0.1," + (os.environ.get("no_proxy") or os.environ.get("NO_PROXY", ""))
    return kept | {
        "CONTRACT_ENGINES": standin_version or "installed",
        "BENCH_MODEL": model or "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "no_proxy": direct,
    }


def run_steps(steps, variables, folder, seconds):
    outcomes, interrupted = [], False
    for name, path in steps.items():
        outcome = Outcome(name, "NOT RUN", "The check was interrupted.")
        try:
            if not interrupted:
                print(f"Running {name}...", file=sys.stderr)
                log = folder / f"{name.replace(' ', '-')}.log"
                outcome = _run_step(name, path, variables, log, seconds)
        except KeyboardInterrupt:
            interrupted = True
        except Exception as error:
            outcome = Outcome(name, "FAILED", f"It could not be run: {error!r}")
        outcomes.append(outcome)
    return outcomes


def _run_step(name, path, variables, log, seconds):
    started = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        results = Path(scratch, "results.xml")
        command = [*PYTEST, path, f"--junitxml={results}", f"--basetemp={scratch}/files"]
        command.append(f"--timeout={seconds / 2}")  # One hung test leaves time for the others.
        status = process.run(command, variables, log, seconds)
        cases = ElementTree.parse(results).findall(".//testcase[@name]") if results.exists() else []
    faults = [
        f"{case.get('name')}: {fault.get('message')}"
        for case in cases
        for fault in (*case.findall("failure"), *case.findall("error"))
    ]
    tags = [{child.tag for child in case} - {"properties"} for case in cases]
    passed, skipped = tags.count(set()), tags.count({"skipped"})
    summary = f"{passed} of {len(cases) - skipped} passed in {time.monotonic() - started:.0f} s"
    if skipped:
        summary += f", {skipped} skipped"
    if status is None:
        summary = f"It hung, and was stopped after {seconds} s; {summary}"
    if status != 0 and not faults:
        faults = [f"Its log ends: {' '.join(log.read_text(errors='replace').splitlines()[-5:])}"]
    figures = [figure.get("value") for case in cases for figure in case.iter("property")]
    return Outcome(name, "ok" if status == 0 and passed else "FAILED", summary, (*faults, *figures))
