"""Runs all the cases at once, again and again, and reports what went wrong."""

import asyncio
import resource
import time
from collections import Counter, defaultdict

import aiohttp

from engines.native.sampling.grammar import CACHED_SECONDS
from tests.app.serving.sharing import adapter_cases, connection_cases, request_cases
from tests.app.serving.sharing.ordinary import Ordinary
from tests.app.serving.sharing.resources import Resources, engine_cpu_seconds, mebibytes_by_process
from tests.app.serving.sharing.target import FILE_LIMIT, FLAGS, PATIENCE, Target, write_files
from tests.app.support import is_idle
from tests.support.server import Server

CASES = [*request_cases.CASES, *connection_cases.CASES, *adapter_cases.CASES]
ORDINARY_CLIENTS = 4
REST_SECONDS = 2
POLL_PATIENCE = 10
TRIM_SECONDS = 6
"""Within this time, an idle server gives the memory that it has freed back to the system."""
PEAK_MIB = 1536
"""The soak stops at once if the server grows by this much, before the machine runs out."""
WARMING_UP = Resources(mebibytes=256, threads=16, processes=0, descriptors=4)
"""Thread pools start their threads on demand, and the KV cache and that of grammars fill up."""
ONCE_WARM = Resources(mebibytes=48, threads=4, processes=0, descriptors=0)
"""The cached grammars differ in size, and a busier moment can still add a thread to a pool."""


async def poll(target, path):
    async with asyncio.timeout(POLL_PATIENCE), target.http.get(path) as response:
        assert response.status == 200, f"got {response.status}"
        await response.read()


async def health(target):
    await poll(target, "/health")


async def dashboard_data(target):
    await poll(target, "/dashboard/data")


class Soak:
    def __init__(self, target, cases):
        self.target, self.cases = target, cases
        self.ordinary = Ordinary()
        self.seconds = defaultdict(list)
        self.faults = Counter()
        self.peak = 0

    async def run(self, seconds):
        await self.ordinary.learn_answers(self.target)
        await dashboard_data(self.target)
        start = Resources.of(self.target.server)
        print(f"At the start: {start}; MiB by process: {mebibytes_by_process(self.target.server)}")
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(self.watch(start))
            await self.load(0)
            await self.fill_grammar_cache()
            warm = await self.settle("Warmed up", start, WARMING_UP)
            await self.load(seconds)
            await self.settle("At the end", warm, ONCE_WARM)
            watching.cancel()
        for source in {"device", "host", "disk"} - set(self.ordinary.sources):
            self.faults[f"no ordinary request had the adapter_source {source}"] += 1

    async def fill_grammar_cache(self):
        """Each round adds a large grammar, which looks like a leak until the cache is full."""
        began = engine_cpu_seconds(self.target.server)
        while engine_cpu_seconds(self.target.server) - began < 3 * CACHED_SECONDS:
            await request_cases.schema_of_500_optional_properties(self.target)

    async def load(self, seconds):
        """Repeat each case until `seconds` have passed, and at least once, beside other clients."""
        end = time.monotonic() + seconds
        cases = asyncio.gather(
            *(
                self.repeat(case, REST_SECONDS, lambda: time.monotonic() > end)
                for case in self.cases
            )
        )
        others = [self.repeat(case, 0.5, cases.done) for case in (health, dashboard_data)]
        for _ in range(ORDINARY_CLIENTS):
            others.append(self.repeat(self.ordinary.ordinary_request, 0.05, cases.done))
        await asyncio.gather(cases, *others)

    async def repeat(self, case, rest, finished):
        while True:
            began = time.monotonic()
            try:
                async with asyncio.timeout(10 * PATIENCE):
                    await case(self.target)
            except (AssertionError, OSError, aiohttp.ClientError) as error:
                self.faults[f"{case.__name__}: {str(error) or repr(error)}"] += 1
            self.seconds[case.__name__].append(time.monotonic() - began)
            await asyncio.sleep(rest)
            if finished():
                return

    async def watch(self, start):
        server = self.target.server
        while server.process.poll() is None:
            self.peak = max(self.peak, Resources.of(server).mebibytes - start.mebibytes)
            assert self.peak < PEAK_MIB, f"the server grew by {self.peak} MiB"
            await asyncio.sleep(0.25)
        raise AssertionError(f"the server exited with {server.process.returncode}")

    async def settle(self, moment, before, allowance):
        """Give the server time to come back to `before`, and return what it then holds."""
        server, deadline = self.target.server, time.monotonic() + PATIENCE
        while True:
            await asyncio.sleep(TRIM_SECONDS)
            left = [] if is_idle(server) else ["requests or KV pages are still held"]
            now = Resources.of(server)
            left += now.excesses(before, allowance)
            if not left or time.monotonic() > deadline:
                print(f"{moment}: {now}; MiB by process: {mebibytes_by_process(server)}")
                self.faults.update(f"{moment}, {text}" for text in left)
                return now

    def print_summary(self):
        for name, seconds in sorted(self.seconds.items()):
            print(f"  {name:<40} {len(seconds):>5} times, the longest {max(seconds):5.1f} s")
        print(f"The server grew by at most {self.peak} MiB.")


async def soak(folder, seconds, cases=CASES):
    """Print a report, and return what went wrong."""
    model, served = write_files(folder)
    with Server(model, "--adapters", served, *FLAGS, fresh=True) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT))
        # Connections are not reused, since a server that is short of descriptors closes idle ones.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        server.http.headers["Connection"] = "close"
        async with aiohttp.ClientSession(server.url, connector=connector) as http:
            run = Soak(Target(server, served, http), cases)
            try:
                await run.run(seconds)
            except* AssertionError as fatal:
                run.faults.update(map(str, fatal.exceptions))
        run.print_summary()
        server.process.terminate()
        if status := server.process.wait(120):
            run.faults[f"the server's exit status was {status}"] += 1
        if "Traceback" in server.log:
            run.faults["the server logged a traceback"] += 1
        if run.faults:
            print(
                *[line for line in server.log.splitlines() if " INFO " not in line][-60:], sep="\n"
            )
    return [f"{fault} ({count} times)" for fault, count in run.faults.items()]
