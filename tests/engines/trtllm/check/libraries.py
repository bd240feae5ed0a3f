"""The libraries that the steps need beside TensorRT-LLM.

pip never writes to the environment that has the package. It only works out what is lacking, and
that goes into a folder which the check alone imports from.
"""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
from importlib import invalidate_caches, metadata
from pathlib import Path

from tests.engines.trtllm.check import ROOT

FOR_TESTS = ["httpx", "hypothesis", "openai", "peft", "pytest>=8", "pytest-asyncio>=1"]
FOR_TESTS += ["pytest-timeout>=2.3"]
PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]


def needed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return project["dependencies"] + FOR_TESTS


def version_of(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def lacking(requirements):
    """Those that are absent or too old. Without `packaging` only the absent ones can be told."""
    absent = [text for text in requirements if not version_of(_name(text))]
    if not version_of("packaging"):
        return absent
    from packaging.requirements import Requirement

    def is_met(text):
        return Requirement(text).specifier.contains(version_of(_name(text)), prereleases=True)

    return [text for text in requirements if text in absent or not is_met(text)]


def held(package):
    """Constraints that keep torch, and each library that `package` pins or caps, as it is."""
    requirements = [text.partition(";")[0] for text in metadata.requires(package) or []]
    names = {"torch", *(_name(text) for text in requirements if re.search("<|==|~=", text))}
    return [f"{name}=={version_of(name)}" for name in sorted(names) if version_of(name)]


def add(requirements, constraints, folder):
    """Put what the environment lacks in `folder`. Raises `CalledProcessError` if pip cannot."""
    with tempfile.TemporaryDirectory() as scratch:
        pins, plan = Path(scratch, "constraints.txt"), Path(scratch, "plan.json")
        pins.write_text("\n".join(constraints))
        _pip("--dry-run", "--report", plan, "--constraint", pins, *requirements)
        chosen = [item["metadata"] for item in json.loads(plan.read_bytes())["install"]]
    if wanted := [f"{item['name']}=={item['version']}" for item in chosen]:
        _pip("--no-deps", "--upgrade", "--target", folder, *wanted)
    invalidate_caches()


def _pip(*arguments):
    subprocess.run([*PIP, *arguments], check=True, capture_output=True, text=True, timeout=900)


def _name(requirement):
    return re.match(r"[\w.-]+", requirement)[0]
