"""Runs tests with every dependency at its lower bound, and within TensorRT-LLM 1.2.1's pins.

    python -m tests.lowest [PYTEST ARGUMENTS]

The environment is kept in .venv-lowest, and is brought up to date when what it is made from
changes. Run this with Python 3.11, since some of these releases have no wheels for a later one.
"""

import hashlib
import json
import subprocess
import sys
import venv

from tests.lowest.bounds import PYPROJECT, TRTLLM_PINS, differences, lower_bounds, tools_for_tests

ROOT = PYPROJECT.parent
FOLDER = ROOT / ".venv-lowest"
PYTHON = FOLDER / "bin" / "python"
TESTS = ["tests/engines/contract", "tests/engines/trtllm", "tests/app", "tests/adapters"]
TESTS += [str(file.relative_to(ROOT)) for file in sorted(ROOT.glob("tests/engines/test_*.py"))]
# Of the native engine's tests, these are quick and lean most on torch, transformers and llguidance.
TESTS += [
    "tests/engines/native/sampling",
    "tests/engines/native/test_parity.py",
    "tests/engines/native/backends/test_cpu.py",
    "tests/engines/native/models/test_loading.py",
    "tests/engines/native/quantization/test_formats.py",
]
PARALLEL = ["--numprocesses", "logical", "--maxprocesses", "4", "--dist", "loadfile"]


def install():
    stamp = FOLDER / "made-from"
    lowest = [f"{name}=={bound}" for name, bound in lower_bounds().items()]
    wanted = [*lowest, *tools_for_tests()]
    recipe = TRTLLM_PINS.read_text() + PYPROJECT.read_text() + " ".join(wanted)
    digest = hashlib.sha256(recipe.encode()).hexdigest()
    if not PYTHON.exists():
        venv.create(FOLDER, with_pip=True)
    if stamp.exists() and stamp.read_text() == digest:
        return
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--constraint", TRTLLM_PINS]
    if subprocess.call([*pip, *wanted, "--editable", ROOT]):
        sys.exit("pip could not install the lower bounds. If they conflict, raise one.")
    stamp.write_text(digest)


def check_versions():
    listing = subprocess.check_output([PYTHON, "-m", "pip", "list", "--format", "json"])
    if found := differences({one["name"]: one["version"] for one in json.loads(listing)}):
        sys.exit("\n".join([*found, f"Remove {FOLDER}, and run this again."]))


if __name__ == "__main__":
    install()
    check_versions()
    arguments = sys.argv[1:] or PARALLEL + TESTS
    sys.exit(subprocess.call([PYTHON, "-m", "pytest", *arguments], cwd=ROOT))
