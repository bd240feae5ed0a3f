"""What Ray's proxy and our ingress add to a stream, beside `loraplex serve` on the same machine.

    python -m benchmarks.ray_hops

It needs the extras `ray` and `dev`, and moves itself into a network that has only loopback. The
model is the tests' tiny random one, whose steps are as short as a GPU's. The two servers take
turns, so that a slow spell of the machine meets both alike. CPU time leaves out the engine's
process, which does the same work in both, and what the other processes use when idle.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from tests.deploy.ray_cluster import KEY, local_cluster, run_with_only_loopback
from tests.support.models import make_adapter, make_model
from tests.support.server import Server

RAYS_PARTS = {"proxy": "ProxyActor", "ingress": ":Ingress", "replica": ":Replica"}
IDLE_SECONDS = 10


@dataclass(frozen=True)
class Workload:
    streams: int
    """This many clients run at once."""
    requests: int
    """Each client sends this many, one after another."""
    tokens: int


WORKLOADS = [Workload(1, 40, 1), Workload(1, 2, 1000), Workload(64, 1, 200)]


@dataclass(frozen=True)
class Reply:
    first_token: float
    last_token: float
    chunks: int


class Target:
    """A target is a server, and the processes that a stream passes through on its way out."""

    def __init__(self, url: str, processes: Mapping[str, psutil.Process]) -> None:
        self._url = url
        self._processes = processes
        before = self._cpu_seconds()
        time.sleep(IDLE_SECONDS)
        used = self._cpu_seconds()
        self.idle_cores = {name: (used[name] - before[name]) / IDLE_SECONDS for name in used}

    def measure(self, workload: Workload) -> dict[str, float]:
        """Run the workload once, and return its figures in milliseconds."""
        before, began = self._cpu_seconds(), time.perf_counter()
        replies = asyncio.run(self._run(workload))
        after, seconds = self._cpu_seconds(), time.perf_counter() - began
        tokens = len(replies) * workload.tokens
        cpu = {
            name: (after[name] - before[name] - idle * seconds) * 1000
            for name, idle in self.idle_cores.items()
        }
        figures = {"first token": statistics.median(reply.first_token for reply in replies) * 1000}
        if workload.tokens == 1:
            return figures | {"CPU a request": sum(cpu.values()) / len(replies)}
        streaming = statistics.median(reply.last_token - reply.first_token for reply in replies)
        figures["between tokens"] = streaming / (workload.tokens - 1) * 1000
        figures["CPU a chunk"] = sum(cpu.values()) / sum(reply.chunks for reply in replies)
        figures["CPU a token"] = sum(cpu.values()) / tokens
        return figures | {f"CPU a token, {name}": used / tokens for name, used in cpu.items()}

    def _cpu_seconds(self) -> dict[str, float]:
        return {name: sum(process.cpu_times()[:2]) for name, process in self._processes.items()}

    async def _run(self, workload: Workload) -> list[Reply]:
        async def client() -> list[Reply]:
            return [await self._stream(session, workload.tokens) for _ in range(workload.requests)]

        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}) as session:
            clients = await asyncio.gather(*(client() for _ in range(workload.streams)))
        return [reply for replies in clients for reply in replies]

    async def _stream(self, session: aiohttp.ClientSession, tokens: int) -> Reply:
        body = {"model": "red", "prompt": "the fox", "max_tokens": tokens, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        began, arrivals, events = time.perf_counter(), [], []
        async with session.post(f"{self._url}/v1/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    arrivals.append(time.perf_counter() - began)
                    events.append(line.removeprefix(b"data: "))
        received = sum(len(json.loads(event)["choices"][0]["token_ids"]) for event in events)
        if received != tokens:
            sys.exit(f"A stream had {received} tokens instead of {tokens}.")
        return Reply(arrivals[0], arrivals[-1], len(events))


def compare(plain: Target, ray: Target, runs: int) -> None:
    print("| Streams | Tokens each | Figure, ms | Without Ray | With Ray | With Ray, range |")
    print("|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        # The first pair only warms both servers up.
        pairs = [(plain.measure(workload), ray.measure(workload)) for _ in range(1 + runs)][1:]
        for figure in pairs[0][1]:
            without = statistics.median(Counter(pair[0])[figure] for pair in pairs)
            under = [pair[1][figure] for pair in pairs]
            print(
                f"| {workload.streams} | {workload.tokens} | {figure} | {without:.3f} "
                f"| {statistics.median(under):.3f} | {min(under):.3f} to {max(under):.3f} |",
                flush=True,
            )
    for name, target in {"Without Ray": plain, "With Ray": ray}.items():
        print(f"{name}, these processes use {sum(target.idle_cores.values()):.1%} of a core idle.")
    print(f"The load average is {psutil.getloadavg()[1]:.1f}, on {psutil.cpu_count()} cores.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        module = [sys.executable, "-m", "benchmarks.ray_hops"]
        return run_with_only_loopback(*module, "--isolated", f"--runs={options.runs}")

    with tempfile.TemporaryDirectory() as work, local_cluster() as cluster:
        model, adapters = make_model(Path(work, "model")), Path(work, "adapters")
        make_adapter(model, adapters / "red")
        with Server(model, "--adapters", adapters, api_key=KEY, fresh=True) as server:
            url = cluster.deploy(model, f"adapters={adapters}", "cpus=1")
            plain = Target(server.url, {"replica": psutil.Process(server.process.pid)})
            parts = {name: cluster.processes(title)[0] for name, title in RAYS_PARTS.items()}
            compare(plain, Target(url, parts), options.runs)
    return 0


if __name__ == "__main__":
    sys.exit(main())
