import os
import subprocess
import sys

import pytest

from tests.deploy.programs import find, running
from tests.support.server import ROOT


@pytest.mark.external
@pytest.mark.timeout(1500)
def test_ray_serve_in_a_network_that_has_only_loopback():
    """Serve's replicas listen on every interface, and no setting changes that."""
    unshare = [find("unshare", "apt-get install util-linux"), "--net"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    bring_up = [find("ip", "apt-get install iproute2"), "link", "set", "lo", "up"]
    trial = subprocess.run([*unshare, *bring_up], capture_output=True, text=True)
    assert trial.returncode == 0, f"cannot make a network namespace: {trial.stderr}"
    shell = ["sh", "-c", f'{" ".join(bring_up)} && exec "$@"', "sh"]
    checks = [sys.executable, "-m", "pytest", "-v", "-m", "external", "tests/deploy/ray_checks.py"]
    with running(*unshare, *shell, *checks, "--disable-warnings", cwd=ROOT) as process:
        assert process.wait() == 0
