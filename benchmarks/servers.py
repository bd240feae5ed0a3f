"""These server processes can outlive the command that started them, and a later one finds them."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import ByteSize, TypeAdapter

from app.cli.bench.workloads import BenchError

ROOT = Path(__file__).resolve().parents[1]
_GRACE_SECONDS = 1


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def python_path(checkout: Path) -> str:
    """Return a PYTHONPATH with `checkout` before this process's own entries."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    # The paths are made absolute, since a server has another working folder.
    return os.pathsep.join(str(Path(entry).resolve()) for entry in (str(checkout), *inherited))


@dataclass(frozen=True)
class DetachedServer:
    """The server's state is kept in `folder`. A supervisor process leads its process group."""

    folder: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{(self.folder / 'port').read_text()}"

    @property
    def running(self) -> bool:
        return self._supervisor() is not None

    @property
    def ready(self) -> bool:
        return self.running and (self.folder / "ready").exists()

    @property
    def starting(self) -> bool:
        return self.running and not (self.folder / "ready").exists()

    @property
    def crashed(self) -> bool:
        """Say whether the server has exited without being stopped."""
        return (self.folder / "pid").exists() and not self.running

    @property
    def age(self) -> float:
        """Return the seconds since the server was started."""
        return time.time() - (self.folder / "pid").stat().st_mtime

    @property
    def weight_bytes(self) -> int | None:
        """Return the size of the weights as loraplex or vLLM logged it, which is rounded."""
        found = re.search(r"(?:memory +weights|Model loading took) ([\d.]+ \w+)", self._log())
        return int(TypeAdapter(ByteSize).validate_python(found[1])) if found else None

    def note(self, name: str, value: object = "") -> None:
        """Keep a fact about this start of the server, for later calls."""
        (self.folder / f"{name}.note").write_text(str(value))

    def noted(self, name: str) -> str | None:
        file = self.folder / f"{name}.note"
        return file.read_text() if file.exists() else None

    def start(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        """Run the command in `folder`, with `{port}` replaced by a free port."""
        self.stop()
        self.folder.mkdir(parents=True, exist_ok=True)
        for file in [self.folder / "ready", *self.folder.glob("*.note")]:
            file.unlink(missing_ok=True)
        port = str(free_port())
        (self.folder / "port").write_text(port)
        words = [str(word).replace("{port}", port) for word in command]
        path = python_path(ROOT)
        with (self.folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.servers", str(self.folder), *words],
                env={**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (self.folder / "pid").write_text(str(process.pid))
        # `running` looks for the command line, which the kernel may not show just after exec.
        while not self.running and process.poll() is None:
            time.sleep(0.01)

    def wait(self, timeout: float) -> float:
        """Block until the server is ready, and return how many seconds its start took."""
        deadline = time.monotonic() + timeout
        while not self.ready:
            if not self.running:
                raise BenchError(f"{self.folder.name} has exited.")
            if time.monotonic() > deadline:
                raise BenchError(f"{self.folder.name} was not ready within {timeout:g} s.")
            time.sleep(0.1)
        return float((self.folder / "ready").read_text())

    def log_tail(self, lines: int = 40) -> str:
        return "\n".join(line[:240] for line in self._log().splitlines()[-lines:])

    def stop(self) -> None:
        """Return once every process of the server has gone, so that its GPU memory is free."""
        if supervisor := self._supervisor():
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                family = [supervisor, *supervisor.children(recursive=True)]
                os.killpg(supervisor.pid, signal.SIGTERM)
                for process in _survivors(family, timeout=_GRACE_SECONDS):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                _survivors(family, timeout=30)
        (self.folder / "pid").unlink(missing_ok=True)

    def _log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def _supervisor(self) -> psutil.Process | None:
        try:
            process = psutil.Process(int((self.folder / "pid").read_text()))
            # The process id may have passed to another program since it was written down.
            return process if str(self.folder) in process.cmdline() else None
        except (FileNotFoundError, psutil.Error):
            return None


def stop_all(servers: Iterable[DetachedServer]) -> None:
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(DetachedServer.stop, servers))


def _survivors(processes: list[psutil.Process], timeout: float) -> list[psutil.Process]:
    def alive(process: psutil.Process) -> bool:
        try:
            # A zombie whose other threads still run has not yet let go of the GPU.
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + timeout
    while (processes := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return processes


def _healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _supervise(folder: Path, command: list[str]) -> None:
    """Run the server and record its start-up time, even if the caller has exited by then."""
    print("$", *command)
    port = int((folder / "port").read_text())
    start = time.monotonic()
    server = subprocess.Popen(command, cwd=folder)
    while server.poll() is None:
        if _healthy(port):
            (folder / "ready.new").write_text(f"{time.monotonic() - start:.1f}")
            (folder / "ready.new").replace(folder / "ready")
            break
        time.sleep(0.2)
    print(f"exit status {server.wait()}")
    os.killpg(0, signal.SIGKILL)  # An orphaned engine process would keep its GPU memory.


if __name__ == "__main__":
    _supervise(Path(sys.argv[1]), sys.argv[2:])
