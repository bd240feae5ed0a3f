import getpass
import socket

import pytest

from tests.engines.trtllm.check import report
from tests.engines.trtllm.check.outcome import Outcome

READY = [Outcome("GPU", "ok", "1 x NVIDIA L4, 23034 MiB, 580.65.06")]


def page(*steps, standin_version=None):
    return report.page(READY, steps, standin_version=standin_version, seconds=12.3)


def test_a_run_on_the_stand_in_says_so_before_its_result():
    step = Outcome("slots", "ok")
    top = page(step, standin_version="1.2.1").partition("Result: PASSED")[0]
    assert "STAND-IN FOR 1.2.1, NOT TENSORRT-LLM" in top
    assert "STAND-IN" not in page(step).upper()


def test_the_page_has_versions_and_names_what_did_not_pass():
    text = page(Outcome("slots", "FAILED"), Outcome("contract", "ok"), Outcome("bench", "NOT RUN"))
    assert "Result: FAILED (slots, bench) in 12 s." in text
    assert f"torch {report.version_of('torch')}" in text and READY[0].summary in text


def test_a_step_with_many_long_failures_stays_short():
    text = page(Outcome("contract", "FAILED", "", ("first " + "word " * 9999 + "last",) * 50))
    assert "first" in text and "last" in text and "46 more" in text
    assert len(text.splitlines()) < 50 and max(map(len, text.splitlines())) <= report.WIDTH


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("401 for opensesame", "opensesame"),
        ("bad token hf_" + "a1" * 17, "a1a1"),
        ("Authorization: Bearer abc.def", "abc.def"),
        ("{'api_key': 'swordfish'}", "swordfish"),
        ("GET https://me:pw@mirror.corp.example/simple failed", "corp"),
        ("HTTPSConnectionPool(host='mirror.corp.example', port=443)", "corp"),
        ("environ({'EDITOR': 'nano'})", "nano"),
        ("File /scratch/secret-project/models/config.json", "secret-project"),
        ("no such folder: /home/someone", "someone"),
        ("[gpu-node7.corp.example:312] abort", "corp"),
        ("ompi.gpu-node7.1000 is locked", "node7"),
        ("pytest-of-tester1 is not owned by tester1", "tester1"),
        ("no route to 192.0.2.7", "192.0"),
    ],
)
def test_nothing_private_reaches_the_page(text, private, monkeypatch):
    monkeypatch.setenv("LORAPLEX_ADMIN_KEY", "opensesame")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-node7")
    monkeypatch.setattr(getpass, "getuser", lambda: "tester1")
    assert private not in page(Outcome("slots", "FAILED", text, (text,)))


def test_what_explains_a_failure_is_kept():
    text = "max_tokens=8 at 12 tokens/s in /opt/lib/worker.py: see docs/tensorrt-llm.md"
    assert text.replace("/opt/lib", "...") in page(Outcome("slots", "FAILED", "", (text,)))
