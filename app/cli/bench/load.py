"""This module runs a workload in a closed loop and summarises the samples."""

import asyncio
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from app.cli.bench.client import Client, Sample
from app.cli.bench.result import Latency, Result
from app.cli.bench.workloads import Workload

BUSY_CLIENT = 0.8
"""If the client uses more than this share of a core, it may be what limits the throughput."""
WARM_UP_TOKENS = 32_768
"""The warm-up's prompts have at most this many tokens together, unless one alone has more."""


class Measurement:
    """This collects the runs of one workload. Other servers may be measured between them."""

    def __init__(self, client: Client, workload: Workload, rates: Sequence[float] = ()) -> None:
        """`rates` are those of earlier runs, whose latencies are not known."""
        self.rates = list(rates)
        self._client = client
        self._workload = workload
        self._adapters = client.adapters_for(workload)
        self._samples: list[Sample] = []
        self._seconds = self._cpu_seconds = 0.0

    async def warm_up(self) -> None:
        """Make the server read every adapter, the most popular last, then send one round."""
        client, workload = self._client, self._workload
        await read_adapters(client, workload, self._adapters)
        requests = min(workload.clients, max(WARM_UP_TOKENS // workload.input_tokens, 1))
        await drive(client, workload, workload.schedule(self._adapters, run=-1)[:requests])

    async def run(self) -> None:
        schedule = self._workload.schedule(self._adapters, run=len(self.rates))
        cpu_start, start = time.process_time(), time.perf_counter()
        samples, seconds = await drive(self._client, self._workload, schedule)
        self._cpu_seconds += time.process_time() - cpu_start
        self._seconds += time.perf_counter() - start
        self.rates.append(round(sum(sample.output_tokens for sample in samples) / seconds, 1))
        self._samples += samples

    def result(self) -> Result:
        samples = self._samples
        tokens = sum(sample.output_tokens for sample in samples)
        return Result(
            workload=self._workload,
            tokens_per_second=statistics.median(self.rates),
            runs=list(self.rates),
            first_token_ms=Latency.in_ms([sample.first_token for sample in samples]),
            between_tokens_ms=Latency.in_ms([gap for sample in samples for gap in sample.gaps]),
            tokens_per_chunk=round(tokens / sum(sample.chunks for sample in samples), 2),
            cached_tokens=sum(sample.cached_tokens for sample in samples),
            client_cpu=round(self._cpu_seconds / self._seconds, 2),
        )


async def measure(client: Client, workload: Workload, runs: int) -> Result:
    measurement = Measurement(client, workload)
    await measurement.warm_up()
    for _ in range(runs):
        await measurement.run()
    return measurement.result()


async def drive(
    client: Client, workload: Workload, schedule: list[str | None]
) -> tuple[list[Sample], float]:
    """Send one request for each entry of `schedule`, and return the samples and the seconds taken.

    Each client sends its next request when its previous one has ended.
    """
    bodies = iter([client.body(workload, adapter) for adapter in schedule])
    samples = []

    async def loop() -> None:
        for body in bodies:
            samples.append(await client.complete(body, workload.n * workload.output_tokens))

    start = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as clients:
            for _ in range(workload.clients):
                clients.create_task(loop())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return samples, time.perf_counter() - start


async def read_adapters(client: Client, workload: Workload, adapters: list[str]) -> None:
    """Ask for one token from each adapter, in reverse order."""
    touch = replace(
        workload, clients=min(workload.clients, 8), input_tokens=8, output_tokens=1, n=1
    )
    await drive(client, touch, list(reversed(adapters)))
