"""The front end's handles on the sandbox's processes, and the pool that keeps them running."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress

import psutil

from app.sandbox.messages import JOB_HEADER, REPLY_HEADER, Reply, Setup

log = logging.getLogger("loraplex")

_RETRY_SECONDS = 1.0
_LOW_PRIORITY = 3
_CLOCK_TICK = 0.01
"""The kernel reports another process's CPU time in steps of this many seconds."""


class Worker:
    """A worker is a process that does one job at a time."""

    def __init__(self, pid: int, writer: asyncio.StreamWriter) -> None:
        self.kind: str | None = None
        """This is the kind of its last job."""
        self.usable = True
        self.reply: asyncio.Future[Reply | None] = asyncio.Future()
        """This is the result of its job, or None if the process ended without one."""
        self._process = psutil.Process(pid)
        self._writer = writer
        self._cpu_before_job = 0.0
        self._cpu_seen = 0.0
        """The job had used this much CPU time when it was last checked."""

    def begin(self, kind: str, job: bytes, memory: int) -> None:
        self.kind, self.reply, self._cpu_seen = kind, asyncio.Future(), 0.0
        self._writer.writelines([JOB_HEADER.pack(len(job), memory), job])

    async def finishes_within(self, cpu_seconds: float) -> bool:
        """Wait for `reply`. Return False as soon as the job has used this much CPU time in all."""
        while self._cpu_seen < cpu_seconds and not self.reply.done():
            left = cpu_seconds - self._cpu_seen
            await asyncio.wait([self.reply], timeout=max(left, _CLOCK_TICK))
            if not self.reply.done():
                self._cpu_seen = self._cpu_used()
        return self.reply.done()

    def lower_priority(self) -> None:
        """Let other processes go first. That cannot be undone, so this is the worker's last job."""
        self.usable = False
        with suppress(psutil.Error, OSError):
            self._process.nice(self._process.nice() + _LOW_PRIORITY)

    def kill(self) -> None:
        self.usable = False
        with suppress(psutil.Error, OSError):
            self._process.kill()

    async def listen(self, reader: asyncio.StreamReader) -> None:
        """Pass on the worker's replies, and return when its process has ended."""
        try:
            while True:
                reply, last, self._cpu_before_job = await _read_reply(reader)
                self.usable = self.usable and not last
                self.reply.set_result(reply)
        except (asyncio.IncompleteReadError, ConnectionError):
            self.usable = False
            if not self.reply.done():
                self.reply.set_result(None)

    def _cpu_used(self) -> float:
        try:
            times = self._process.cpu_times()
        # The process has ended, or there is no file descriptor to read its time with.
        except (psutil.Error, OSError):
            return 0.0
        return times.user + times.system - self._cpu_before_job


class WorkerPool:
    """The pool keeps `size` workers, and replaces each as soon as it ends."""

    def __init__(self, setup: Setup, size: int) -> None:
        self._setup = setup
        self._fork_server: _ForkServer | None = None
        self._forking = asyncio.Lock()
        self._idle: list[Worker] = []
        self._has_idle = asyncio.Event()
        self._keepers = [asyncio.create_task(self._keep_one_worker()) for _ in range(size)]

    async def take(self, kind: str) -> Worker:
        """Return an idle worker. One that did this kind of job is best, as it caches templates."""
        while True:
            self._idle = [worker for worker in self._idle if worker.usable]
            if self._idle:
                break
            self._has_idle.clear()
            await self._has_idle.wait()
        worker = min(reversed(self._idle), key=lambda w: (w.kind != kind, w.kind is not None))
        self._idle.remove(worker)
        return worker

    def give_back(self, worker: Worker) -> None:
        """Take a worker back. If its job is still running, it is killed."""
        if worker.usable and worker.reply.done():
            self._add_idle(worker)
        else:
            worker.kill()

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.wait(self._keepers)
        if self._fork_server:
            self._fork_server.close()

    def _add_idle(self, worker: Worker) -> None:
        self._idle.append(worker)
        self._has_idle.set()

    async def _keep_one_worker(self) -> None:
        while True:
            try:
                reader, writer = await asyncio.open_unix_connection(sock=await self._fork())
                with closing(writer):
                    greeting, _, _ = await _read_reply(reader)
                    worker = Worker(int(greeting.text), writer)
                    self._add_idle(worker)
                    await worker.listen(reader)
            except (OSError, asyncio.IncompleteReadError, psutil.Error) as error:
                log.warning("Cannot start a process for schemas and chat templates: %r", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _fork(self) -> socket.socket:
        """Ask for a new worker, and return the socket on which it will answer."""
        async with self._forking:
            if self._fork_server and self._fork_server.has_ended():
                self._fork_server.close()
                self._fork_server = None
            if not self._fork_server:
                self._fork_server = _ForkServer()
                await asyncio.to_thread(self._fork_server.set_up, self._setup)
            return self._fork_server.fork()


class _ForkServer:
    """The fork server ends, with all its workers, when the front end's socket closes."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "app.sandbox.fork_server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C then reaches only the front end, which drains.
            )

    def set_up(self, setup: Setup) -> None:
        """Send the setup. This call blocks until the process has read it."""
        assert self._process.stdin
        with self._process.stdin as pipe:
            pickle.dump(setup, pipe)

    def fork(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return ours

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        self._control.close()
        if not self.has_ended():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


async def _read_reply(reader: asyncio.StreamReader) -> tuple[Reply, bool, float]:
    size, refused, last, cpu = REPLY_HEADER.unpack(await reader.readexactly(REPLY_HEADER.size))
    return Reply((await reader.readexactly(size)).decode(), refused), last, cpu
