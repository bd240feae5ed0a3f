"""The lowest versions that pyproject.toml allows."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
TRTLLM_PINS = Path(__file__).with_name("trtllm-1.2.1.txt")
EXTRAS = ("verify", "stores")
"""Ray needs a newer fastapi than TensorRT-LLM 1.2.1 allows, so its extra is not among these."""
NOT_FOR_TESTS = {"loraplex", "import-linter", "mypy", "ruff", "types-psutil", "types-regex"}


def lower_bounds():
    """Return the lowest version of each dependency, by its name."""
    project = _project()
    extras = [text for extra in EXTRAS for text in project["optional-dependencies"][extra]]
    requirements = map(Requirement, project["dependencies"] + extras)
    return {canonicalize_name(one.name): lower_bound(one) for one in requirements}


def lower_bound(requirement):
    bounds = [Version(one.version) for one in requirement.specifier if one.operator == ">="]
    if len(bounds) != 1:
        raise ValueError(f"Give {requirement} one lower bound in pyproject.toml, with >=.")
    return bounds[0]


def tools_for_tests():
    """Return the names of what only the tests need. Any version that fits the rest will do."""
    requirements = map(Requirement, _project()["optional-dependencies"]["dev"])
    needed = [one.name for one in requirements if not one.marker or one.marker.evaluate()]
    return [name for name in needed if name not in NOT_FOR_TESTS]


def differences(installed):
    """Say which dependencies are not at their bounds. `installed` has versions by their names."""
    versions = {canonicalize_name(name): version for name, version in installed.items()}
    found = []
    for name, bound in lower_bounds().items():
        version = versions.get(name)
        # The public version leaves out a build's label, such as torch's +cpu.
        if version is None or Version(Version(version).public) != bound:
            found.append(f"{name} is {version or 'missing'}, and its lower bound is {bound}.")
    return found


def _project():
    return tomllib.loads(PYPROJECT.read_text())["project"]
