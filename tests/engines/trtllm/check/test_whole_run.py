"""The whole check passes on the stand-in, and each step fails on one that has been broken."""

import shutil
import subprocess
import sys

import pytest

from tests.engines.trtllm import standin
from tests.engines.trtllm.check import ROOT, runner

pytestmark = [pytest.mark.external, pytest.mark.timeout(1800)]

# This goes at the end of a copy of the stand-in. `keywords` are those of the method's caller.
BREAK = """
import psutil
def _broken(self, *arguments, _method=LLM.{0}, **keywords):
    {1}
    return _method(self, *arguments, **keywords)
LLM.{0} = _broken
"""
FAULTS = {
    "projections": (
        ("__init__", "keywords['lora_config']['lora_target_modules'].remove('attn_dense')"),
        "these differ from PEFT: o_proj, all",
    ),
    "contract": (("generate_async", "keywords['cache_salt'] = None"), "unless_its_salt_differs"),
    "slots": (
        ("generate_async", "if len(self.worker.loras) > 9: keywords['lora_request'] = None"),
        "differs from PEFT",
    ),
    "long chats": (("__init__", "keywords['max_batch_size'] = 2"), "waited for each other"),
    "dead worker": (("__init__", "psutil.Process.cmdline = lambda _: []"), "the request hung"),
    "coalescing": (("__init__", "keywords['max_batch_size'] = 1"), "were not coalesced"),
    "bench": (("__init__", "raise RuntimeError('out of memory')"), "out of memory"),
}


def test_the_check_passes_on_the_stand_in(version, tmp_path):
    command = [sys.executable, "-m", __package__, "--standin", version, "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == (tmp_path / "report.txt").read_text()
    assert f"STAND-IN FOR {version}, NOT TENSORRT-LLM" in done.stdout.splitlines()[2]
    assert all(f"ok         {name}" in done.stdout for name in runner.STEPS), done.stdout
    assert done.returncode == 0


@pytest.mark.parametrize("step", runner.STEPS)
def test_a_step_fails_on_a_broken_package(step, tmp_path):
    fault, words = FAULTS[step]
    broken = shutil.copytree(standin.FOLDER, tmp_path / "broken")
    with (broken / "tensorrt_llm/__init__.py").open("a") as file:
        file.write(BREAK.format(*fault))
    variables = runner.step_variables(None, None) | standin.environment("1.3.0")
    variables |= {"PYTHONPATH": str(broken), "PYTEST_ADDOPTS": "--exitfirst"}
    [outcome] = runner.run_steps({step: runner.STEPS[step]}, variables, tmp_path, 600)
    assert outcome.status == "FAILED"
    assert words in " ".join(outcome.details)
