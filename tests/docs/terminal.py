"""Runs the manual's commands as a reader would, in a folder of their own."""

import os
import re
import ssl
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.server import ROOT, eventually, free_port


class Terminal:
    """Commands run as they are written, but for `MODEL` and the port, and on the CPU."""

    def __init__(self, folder, model):
        self.folder, self._model, self._port = folder, str(model), free_port()
        self._server = None
        (folder / "examples").symlink_to(ROOT / "examples")
        # With this file, curl exits non-zero on an HTTP error.
        (folder / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
        self._variables = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "CURL_HOME": str(folder),
            "OMP_NUM_THREADS": "1",
            "KEY": "a-long-random-key",
            "LORAPLEX_PORT": str(self._port),
            "LORAPLEX_DEVICE": "cpu",
            "LORAPLEX_DRAIN_DELAY": "0",
            "LORAPLEX_KV_CACHE_MEMORY": "256MiB",
        }

    def run(self, command, language="sh"):
        """Return what the command prints. A server is left running, in place of the last one."""
        command = re.sub(r"\bMODEL\b", self._model, command)
        command = command.replace("localhost:8000", f"localhost:{self._port}")
        if command.startswith("loraplex serve "):
            return self._serve(command)
        program = sys.executable if language == "python" else "bash"
        done = subprocess.run(
            [program, "-c", command],
            cwd=self.folder,
            env=os.environ | self._variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def _serve(self, command):
        self.close()
        log = self.folder / "server.log"
        with log.open("wb") as file:
            self._server = subprocess.Popen(
                ["bash", "-c", f"exec {command}"],
                cwd=self.folder,
                env=os.environ | self._variables,
                stdout=file,
                stderr=file,
            )
        eventually(lambda: self._server.poll() is not None or self._is_ready(command), 300)
        assert self._server.poll() is None, f"{command}\n{log.read_text()}"
        return log.read_text()

    def _is_ready(self, command):
        scheme, trusted = "http", False
        if "--ssl-certfile" in command:
            scheme, trusted = "https", ssl.create_default_context(cafile=self.folder / "cert.pem")
        try:
            return httpx.get(f"{scheme}://127.0.0.1:{self._port}/health", verify=trusted).is_success
        except httpx.TransportError:
            return False

    def close(self):
        if self._server:
            self._server.terminate()
            try:
                self._server.wait(60)
            finally:
                self._server.kill()
