"""What can be known of the lower bounds without installing them."""

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.lowest.bounds import PYPROJECT, TRTLLM_PINS, differences, lower_bound, lower_bounds


def specifiers(file):
    lines = [line for line in file.read_text().splitlines() if not line.startswith("#")]
    return {canonicalize_name(one.name): one.specifier for one in map(Requirement, lines)}


def test_the_bounds_are_within_tensorrt_llms_pins():
    bounds, pins = lower_bounds(), specifiers(TRTLLM_PINS)
    shared = bounds.keys() & pins.keys()
    assert shared and not [name for name in shared if bounds[name] not in pins[name]]


def test_every_dependency_has_a_tested_version():
    assert lower_bounds().keys() <= specifiers(PYPROJECT.with_name("constraints.txt")).keys()


def test_a_version_that_is_not_the_bound_is_named():
    installed = {name.upper(): f"{bound}.0+cpu" for name, bound in lower_bounds().items()}
    assert differences(installed) == []
    installed["NUMPY"] = "99.1"
    del installed["OBSTORE"]
    numpy, obstore = differences(installed)
    assert numpy.startswith("numpy is 99.1") and obstore.startswith("obstore is missing")


def test_a_dependency_without_a_bound_is_refused():
    with pytest.raises(ValueError, match="one lower bound"):
        lower_bound(Requirement("numpy<3"))
