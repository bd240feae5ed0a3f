"""This module runs a workload in a closed loop and summarises the samples."""

import asyncio
import statistics
import time
from dataclasses import replace

from app.cli.bench.client import Client, Sample
from app.cli.bench.result import Latency, Result
from app.cli.bench.workloads import Workload

BUSY_CLIENT = 0.8
"""If the client uses more than this share of a core, it may be what limits the throughput."""


async def measure(client: Client, workload: Workload, runs: int) -> Result:
    adapters = client.adapters_for(workload)
    await _warm_up(client, workload, adapters)
    samples: list[Sample] = []
    rates = []
    cpu_start, start = time.process_time(), time.perf_counter()
    for run in range(runs):
        batch, seconds = await drive(client, workload, workload.schedule(adapters, run))
        rates.append(round(sum(sample.output_tokens for sample in batch) / seconds, 1))
        samples += batch
    client_cpu = (time.process_time() - cpu_start) / (time.perf_counter() - start)
    gaps = [gap for sample in samples for gap in sample.gaps]
    tokens = sum(sample.output_tokens for sample in samples)
    return Result(
        workload=workload,
        tokens_per_second=statistics.median(rates),
        runs=rates,
        first_token_ms=Latency.in_ms([sample.first_token for sample in samples]),
        between_tokens_ms=Latency.in_ms(gaps),
        tokens_per_chunk=round(tokens / sum(sample.chunks for sample in samples), 2),
        cached_tokens=sum(sample.cached_tokens for sample in samples),
        client_cpu=round(client_cpu, 2),
    )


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


async def _warm_up(client: Client, workload: Workload, adapters: list[str]) -> None:
    """Make the server read every adapter, the most popular last, then send one full round."""
    await read_adapters(client, workload, adapters)
    await drive(client, workload, workload.schedule(adapters, run=-1)[: workload.clients])


async def read_adapters(client: Client, workload: Workload, adapters: list[str]) -> None:
    """Ask for one token from each adapter, in reverse order."""
    touch = replace(
        workload, clients=min(workload.clients, 8), input_tokens=8, output_tokens=1, n=1
    )
    await drive(client, touch, list(reversed(adapters)))
