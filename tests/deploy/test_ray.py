import sys

import pytest

from tests.deploy.ray_cluster import run_with_only_loopback


@pytest.mark.external
@pytest.mark.timeout(1500)
def test_ray_serve_in_a_network_that_has_only_loopback():
    checks = [sys.executable, "-m", "pytest", "-v", "-m", "external", "tests/deploy/ray_checks.py"]
    assert run_with_only_loopback(*checks, "--disable-warnings") == 0
