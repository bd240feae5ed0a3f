"""The sandbox's first process: `python -m app.sandbox.fork_server SOCKET_FD`.

It imports the libraries once, and forks a worker for each socket that the front end sends it. So a
worker that was killed is replaced in milliseconds. It never runs a client's job itself.
"""

import gc
import os
import pickle
import resource
import signal
import socket
import sys
import time
from pathlib import Path
from typing import NoReturn

from app.sandbox import limits
from app.sandbox.messages import JOB_HEADER, REPLY_HEADER, Reply
from app.sandbox.work import Work

_STACK_IF_UNLIMITED = 2 * 2**20
"""glibc gives a thread the stack that `ulimit -s` says, or this if that is unlimited."""
_STACK_MARGIN = 256 * 2**10


def main() -> None:
    # The front end decides when this process ends: a SIGTERM to both must not cut a drain short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # With this, the kernel reaps the workers that end.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=int(sys.argv[1]))
    control.setblocking(True)
    work = Work(pickle.load(sys.stdin.buffer))
    gc.freeze()
    while sockets := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=sockets[0]) as channel:
            if os.fork() == 0:
                control.close()
                _be_worker(channel, work)
    # The front end is gone, however it ended. The workers are in this process's group.
    os.killpg(os.getpid(), signal.SIGKILL)


def _be_worker(channel: socket.socket, work: Work) -> NoReturn:
    try:
        # The front end reports a crash, and what Rust prints can hold a client's text.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        _set_limit(resource.RLIMIT_CORE, 0)
        _limit_stack()
        _serve(channel, work)
    finally:
        os._exit(0)


def _serve(channel: socket.socket, work: Work) -> None:
    """Do one job after another, until the front end leaves or this process has grown."""
    first_size = _address_space()
    _send(channel, Reply(str(os.getpid())), last=False)
    with channel.makefile("rb") as stream:
        while header := stream.read(JOB_HEADER.size):
            size, memory = JOB_HEADER.unpack(header)
            if first_size:
                _set_limit(resource.RLIMIT_AS, first_size + memory)
            # The front end enforces the deadline. This signal ends the process if it cannot.
            signal.setitimer(signal.ITIMER_PROF, limits.CPU_SECONDS + 1)
            reply = work.run(pickle.loads(stream.read(size)), size)
            last = _address_space() > first_size + limits.KEPT_BYTES
            _send(channel, reply, last=last)
            if last:
                return


def _send(channel: socket.socket, reply: Reply, *, last: bool) -> None:
    text = reply.text.encode(errors="backslashreplace")
    channel.sendall(REPLY_HEADER.pack(len(text), reply.refused, last, time.process_time()) + text)


def _limit_stack() -> None:
    """Keep the stack below that of any thread that will compile a grammar again.

    TensorRT-LLM's threads have the default size.
    """
    usual = resource.getrlimit(resource.RLIMIT_STACK)[0]
    if usual == resource.RLIM_INFINITY:
        usual = _STACK_IF_UNLIMITED
    _set_limit(resource.RLIMIT_STACK, min(usual, limits.STACK_BYTES) - _STACK_MARGIN)


def _set_limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _address_space() -> int:
    """Return this process's size in bytes, or 0 outside Linux, which alone enforces a cap on it."""
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()


if __name__ == "__main__":
    main()
