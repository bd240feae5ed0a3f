"""What TensorRT-LLM's install guide asks for, and what the check itself needs.

The guide is upstream's docs/source/installation/installation-guide.md, and linux.md in 1.2.
Imports are tried in a process of their own, since a broken MPI can hang one (TensorRT-LLM#2405) or
abort it (TensorRT-LLM#2286).
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.engines.trtllm import standin
from tests.engines.trtllm.check import ROOT, libraries
from tests.engines.trtllm.check.outcome import Outcome

PROBE_SECONDS = 300


class Missing(Exception):
    """Its message says what was found instead."""


def ask(*command):
    """Return what the command prints, or raise `Missing` with its last words."""
    try:
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, errors="replace", timeout=PROBE_SECONDS
        )
    except OSError as error:
        raise Missing(f"{command[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise Missing(f"No answer came in {PROBE_SECONDS} s") from error
    if done.returncode:
        raise Missing(last_line(done.stderr) or f"It exited with status {done.returncode}")
    return done.stdout


def last_line(text):
    return text.strip().rpartition("\n")[2]


def evaluate(module, expression):
    """Libraries print as they load and as they exit, so the answer's line is marked."""
    output = ask(sys.executable, "-c", f"import {module}\nprint('\\nanswer:', {expression})")
    return output.rpartition("\nanswer: ")[2].partition("\n")[0]


def package():
    if (spec := find_spec("tensorrt_llm")) is None:
        raise Missing("This Python does not have it")
    if Path(spec.origin or "").resolve().is_relative_to(Path(standin.FOLDER).resolve()):
        raise Missing("What PYTHONPATH leads to is the tests' stand-in")
    return evaluate("engines.trtllm.releases as releases", "releases.import_runtime().name")


def open_mpi():
    banner = ask("mpirun", "--version").strip().partition("\n")[0]
    if not re.search("Open ?(MPI|RTE)", banner):
        raise Missing(f"mpirun is another MPI's: {banner}")
    return banner


def toolkit():
    """Without CUDA_HOME this looks where torch does, since a container need not set it."""
    home = os.environ.get("CUDA_HOME")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    note = "" if home else ", and CUDA_HOME is not set"
    try:
        release = re.search(r"release ([\d.]+)", ask(nvcc, "--version"))
    except Missing as error:
        raise Missing(f"{error}{note}") from error
    if not release or not release[1].startswith("13."):
        raise Missing(f"nvcc is of release {release and release[1]}{note}")
    return release[1] + note


def torch_build():
    cuda = evaluate("torch", "torch.version.cuda")
    if not cuda.startswith("13."):
        raise Missing("It is built for " + ("the CPU" if cuda == "None" else f"CUDA {cuda}"))
    return f"CUDA {cuda}"


def gpu():
    query = "--query-gpu=name,memory.total,driver_version"
    cards = ask("nvidia-smi", query, "--format=csv,noheader").strip().splitlines()
    if evaluate("torch", "torch.cuda.is_available()") != "True":
        raise Missing(f"torch cannot use {'; '.join(cards) or 'any'}")
    return "; ".join(f"{cards.count(card)} x {card}" for card in dict.fromkeys(cards))


def other_libraries():
    if lacking := libraries.lacking(libraries.needed()):
        raise Missing(", ".join(lacking))
    return "loraplex's and the tests'"


# Each has its name, its probe and its remedy.
PACKAGE = (
    "TensorRT-LLM",
    package,
    "Install a supported release as docs/tensorrt-llm.md says, or name the Python that has one: "
    "make check-trtllm PYTHON=...",
)
PLATFORM = (
    ("Open MPI", open_mpi, "On Ubuntu: apt-get install libopenmpi-dev"),
    ("CUDA Toolkit", toolkit, "Install the CUDA Toolkit 13, and set CUDA_HOME to its folder."),
    (
        "torch's build",
        torch_build,
        "Install the release's torch from PyTorch's index for CUDA 13, such as cu130 for 1.2.",
    ),
    ("GPU", gpu, "It takes an NVIDIA GPU, Ampere or newer, and a driver for CUDA 13."),
)
LIBRARIES = (
    "Libraries",
    other_libraries,
    "Where the Python has TensorRT-LLM, and pip can reach an index, the check fetches these.",
)


def examine(name, probe, remedy):
    try:
        return Outcome(name, "ok", probe())
    except Missing as error:
        return Outcome(name, "MISSING", str(error), (remedy,))


def examine_all(standin_version):
    if standin_version:
        found = [Outcome(name, "not needed") for name, _, _ in (PACKAGE, *PLATFORM)]
    else:
        found = [examine(*prerequisite) for prerequisite in (PACKAGE, *PLATFORM)]
    return [*found, examine(*LIBRARIES)]


def can_run(outcomes):
    """If the package imports and has a GPU, the steps are worth running whatever else is amiss."""
    return all(o.is_good for o in outcomes if o.name in ("TensorRT-LLM", "GPU", "Libraries"))
