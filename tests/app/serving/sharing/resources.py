"""What a server's processes hold, all together."""

from contextlib import suppress
from typing import NamedTuple

import psutil


class Resources(NamedTuple):
    mebibytes: int
    threads: int
    processes: int
    descriptors: int

    @classmethod
    def of(cls, server):
        return cls(*map(sum, zip(*by_process(server), strict=True)))

    def excesses(self, before, allowance):
        """Describe each figure that has grown by more than its allowance."""
        return [
            f"{name} went from {then} to {now}"
            for name, now, then, allowed in zip(self._fields, self, before, allowance, strict=True)
            if now > then + allowed
        ]


def by_process(server):
    root, rows = psutil.Process(server.process.pid), []
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # It has just ended.
            memory = process.memory_info().rss // 2**20
            rows.append(Resources(memory, process.num_threads(), 1, process.num_fds()))
    return rows


def mebibytes_by_process(server):
    return [row.mebibytes for row in by_process(server)]


def engine_cpu_seconds(server):
    children = psutil.Process(server.process.pid).children()
    (engine,) = [child for child in children if "engines.native.process.worker" in child.cmdline()]
    return engine.cpu_times().user
