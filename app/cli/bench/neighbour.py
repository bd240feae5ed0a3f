"""This module measures a quiet client, first alone and then beside a flood."""

import asyncio
import random
import statistics
import time
from collections import Counter
from dataclasses import replace

from app.cli.bench.client import Client, Sample
from app.cli.bench.flood import REQUEST_ERRORS, RETRY_SECONDS, Flooder, failure_kind
from app.cli.bench.load import drive, read_adapters
from app.cli.bench.result import Latency, NeighbourResult, QuietResult, Result
from app.cli.bench.workloads import Workload

_LONGEST_PAUSE = 0.02
"""The quiet client pauses at random between requests, so that they arrive anywhere in a step."""


class QuietClient:
    """This client sends short streamed requests, and keeps their times over all runs."""

    def __init__(
        self, client: Client, workload: Workload, adapter: str | None, patience: float
    ) -> None:
        self.samples: list[Sample] = []
        self._client = client
        self._workload = workload
        self._adapter = adapter
        self._patience = patience
        self._requests = self._no_first_token = 0
        self._waits: list[float] = []
        self._failures: Counter[str] = Counter()

    async def send_for(self, seconds: float) -> None:
        """Send the workload's requests, but begin none after `seconds`."""
        end = time.perf_counter() + seconds
        requests = iter(range(self._workload.requests))

        async def loop() -> None:
            for _ in requests:
                await asyncio.sleep(random.uniform(0, _LONGEST_PAUSE))
                await self._send()
                if time.perf_counter() >= end:
                    return

        await asyncio.gather(*(loop() for _ in range(self._workload.clients)))

    def result(self) -> QuietResult:
        return QuietResult(
            requests=self._requests,
            first_token_ms=Latency.in_ms(self._waits),
            longest_first_token_ms=round(1000 * max(self._waits), 2) if self._waits else None,
            between_tokens_ms=Latency.in_ms([gap for each in self.samples for gap in each.gaps]),
            no_first_token=self._no_first_token,
            failures=dict(self._failures),
        )

    async def _send(self) -> None:
        workload = self._workload
        body, tokens = (
            self._client.body(workload, self._adapter),
            workload.n * workload.output_tokens,
        )
        self._requests += 1
        first_token: list[float] = []
        started = time.perf_counter()
        try:
            async with asyncio.timeout(self._patience):
                self.samples.append(await self._client.complete(body, tokens, first_token.append))
        except REQUEST_ERRORS as error:
            if isinstance(error, TimeoutError) and not first_token:
                # Leaving this wait out would make the worst server look the best.
                self._waits.append(time.perf_counter() - started)
                self._no_first_token += 1
            else:
                self._failures[failure_kind(error)] += 1
                await asyncio.sleep(RETRY_SECONDS)
        self._waits += first_token


async def measure_neighbour(client: Client, workload: Workload, runs: int) -> Result:
    flood = workload.flood
    assert flood
    adapters = client.adapters_for(workload)
    own = adapters[0] if adapters else None
    alone = QuietClient(client, workload, own, flood.patience_seconds)
    beside = QuietClient(client, workload, own, flood.patience_seconds)
    flooder = Flooder(client, workload, flood.parts, adapters[1:] or adapters)
    await read_adapters(client, replace(workload, clients=8), adapters)
    cpu_seconds = seconds = 0.0
    for _ in range(runs):
        # This request makes the adapter resident. Its failure is fatal, since the server is idle.
        await drive(client, workload, [own])
        await alone.send_for(flood.alone_seconds)
        async with flooder.running():
            await asyncio.sleep(flood.head_start_seconds)
            cpu_start, start = time.process_time(), time.perf_counter()
            await beside.send_for(flood.beside_seconds)
            cpu_seconds += time.process_time() - cpu_start
            seconds += time.perf_counter() - start
    await client.discover()  # A server that the flood has ended gets no figure.
    parts = [tally.result() for tally in flooder.tallies]
    neighbour = NeighbourResult(alone.result(), beside.result(), parts)
    tokens = sum(sample.output_tokens for sample in beside.samples)
    chunks = sum(sample.chunks for sample in beside.samples)
    return Result(
        workload=workload,
        tokens_per_second=statistics.median(flooder.rates),
        runs=flooder.rates,
        first_token_ms=neighbour.beside.first_token_ms,
        between_tokens_ms=neighbour.beside.between_tokens_ms,
        tokens_per_chunk=round(tokens / max(chunks, 1), 2),
        cached_tokens=sum(sample.cached_tokens for sample in beside.samples),
        client_cpu=round(cpu_seconds / seconds, 2),
        neighbour=neighbour,
    )
