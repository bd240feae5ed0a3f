"""A local Ray cluster, in a network that has only loopback.

Serve's replicas listen on every interface, and no setting changes that. Ray also calls out unless
it is told not to. So tests and benchmarks start Ray only through this module.
"""

import os
import secrets
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.deploy.programs import answers, find, running
from tests.support.server import ROOT, eventually, free_port

INSTALL = "pip install '.[ray]'"
KEY = "ray-test-key"


def run_with_only_loopback(*command):
    """Run a command in a network namespace of its own, and return its exit status."""
    unshare = [find("unshare", "apt-get install util-linux"), "--net"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    bring_up = [find("ip", "apt-get install iproute2"), "link", "set", "lo", "up"]
    trial = subprocess.run([*unshare, *bring_up], capture_output=True, text=True)
    assert trial.returncode == 0, f"cannot make a network namespace: {trial.stderr}"
    shell = ["sh", "-c", f'{" ".join(bring_up)} && exec "$@"', "sh"]
    with running(*unshare, *shell, *command, cwd=ROOT) as process:
        return process.wait()


@dataclass
class Cluster:
    url: str
    head: psutil.Process
    env: dict

    def serve(self, *words):
        command = [find("serve", INSTALL), *map(str, words)]
        subprocess.run(command, env=self.env, cwd=self.env["HOME"], check=True)

    def deploy(self, model, *arguments, prefix="/"):
        """Serve `model` as `base` with the documented command, and return its URL."""
        name = prefix.strip("/") or "default"
        arguments = [f"model={model}", "served-model-name=base", *arguments]
        arguments += ["device=cpu", "dtype=float32"]
        options = ["--non-blocking", f"--name={name}", f"--route-prefix={prefix}"]
        self.serve("run", *options, "app.ray_serve:build", *arguments)
        url = self.url + prefix.rstrip("/")
        eventually(lambda: answers(f"{url}/health"))
        return url

    def processes(self, text):
        """Return the cluster's processes whose command line holds this text."""
        found = []
        for process in self.head.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if text in " ".join(process.cmdline()):
                    found.append(process)
        return found


@contextmanager
def local_cluster():
    ray = find("ray", INSTALL)
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    assert up == ["lo"], "run test_ray.py, which gives the cluster a network of its own"
    # Not tmp_path: Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file Ray asks cloud metadata services where it runs, even with usage off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        port, http_port = free_port(), free_port()
        env = os.environ | {
            "HOME": home,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "RAY_ADDRESS": f"127.0.0.1:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",  # or `ray start` reports that reports are off
            "RAY_worker_niceness": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback only
            "LORAPLEX_API_KEY": KEY,
        }
        head = [ray, "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}"]
        head += ["--disable-usage-stats", "--include-dashboard=false", f"--temp-dir={home}"]
        head += ["--num-cpus=2", "--num-gpus=0", f"--object-store-memory={2**28}"]
        head += ["--dashboard-agent-listen-port=0"]
        with running(*head, env=env, cwd=home) as process:
            started = Path(home, "ray_current_cluster")
            eventually(lambda: started.exists() or process.poll() is not None, timeout=180)
            assert process.poll() is None, "`ray start` has exited"
            cluster = Cluster(f"http://127.0.0.1:{http_port}", psutil.Process(process.pid), env)
            cluster.serve("start", "--http-host=127.0.0.1", f"--http-port={http_port}")
            yield cluster
