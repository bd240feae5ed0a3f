"""The one page to paste into a bug report."""

import platform
import textwrap

from tests.engines.trtllm.check.libraries import version_of
from tests.engines.trtllm.check.prerequisites import Missing, ask
from tests.engines.trtllm.check.redact import redact

WIDTH = 100
LIBRARIES = ("tensorrt_llm", "torch", "transformers", "peft", "llguidance", "fastapi", "numpy")
MOST_DETAILS = 4
SUMMARY_CHARACTERS = 1000
DETAIL_CHARACTERS = 400
OFFER = (
    "Without the package or a GPU, make check-trtllm STANDIN=1.2.1 runs the steps against the "
    "tests' stand-in."
)


def page(prerequisites, steps, *, standin_version, seconds):
    lines = ["loraplex: make check-trtllm", ""]
    if standin_version:
        lines += _wrap(
            f"THIS RAN AGAINST THE TESTS' STAND-IN FOR {standin_version}, NOT TENSORRT-LLM. It "
            "says nothing about the real package, a GPU or their speed."
        )
    bad = [outcome.name for outcome in (*prerequisites, *steps) if not outcome.is_good]
    verdict = f"FAILED ({', '.join(bad)})" if bad else "PASSED"
    lines += _wrap(f"Result: {verdict} in {seconds:.0f} s." + ("" if steps else " No step ran."))
    lines += ["", *_wrap(f"Versions: {_versions()}"), "", "Prerequisites"]
    lines += [line for outcome in prerequisites for line in _row(outcome)]
    if steps:
        lines += ["", "Steps", *(line for outcome in steps for line in _row(outcome))]
    elif not standin_version:
        lines += ["", *_wrap(OFFER)]
    return "\n".join(lines) + "\n"


def _versions():
    try:
        commit = ask("git", "describe", "--always", "--dirty", "--exclude=*").strip()
    except Missing:
        commit = "(not a clone)"
    found = [f"{name} {version_of(name) or '(none)'}" for name in (*LIBRARIES, "mpi4py")]
    system = f"{platform.system()} {platform.machine()}"
    return ", ".join([f"loraplex {commit}", f"Python {platform.python_version()}", *found, system])


def _row(outcome):
    head = f"  {outcome.status:<11}{outcome.name:<15}"
    summary = _brief(outcome.summary, SUMMARY_CHARACTERS)
    lines = _wrap(summary, head, " " * len(head)) or [head.rstrip()]
    for detail in outcome.details[:MOST_DETAILS]:
        lines += _wrap(_brief(detail, DETAIL_CHARACTERS), " " * 13 + "- ", " " * 15)
    if (more := len(outcome.details) - MOST_DETAILS) > 0:
        lines.append(" " * 13 + f"- and {more} more in the step's log")
    return lines


def _brief(text, most):
    """Both ends stay, since an assertion begins with its reason and a log ends with it."""
    text, half = " ".join(redact(text).split()), most // 2
    return text if len(text) <= most else f"{text[:half]} [...] {text[-half:]}"


def _wrap(text, first="", others=""):
    return textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=others, break_on_hyphens=False
    )
