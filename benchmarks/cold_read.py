"""Measure how a running stream fares while the server reads an adapter from its folder.

python -m benchmarks.cold_read URL ADAPTER...    # adapters that the server has not read yet
"""

import asyncio
import statistics
import sys
from dataclasses import replace

import uvloop

from app.cli.bench.client import Client, connect
from app.cli.bench.workloads import CUSTOM

STREAM = replace(CUSTOM, input_tokens=8, output_tokens=500)
ONE_TOKEN = replace(STREAM, output_tokens=1)


def describe(gaps: list[float]) -> str:
    middle, p99 = statistics.median(gaps), statistics.quantiles(gaps, n=100, method="inclusive")[-1]
    figures = " / ".join(f"{1000 * gap:.1f}" for gap in (middle, p99, max(gaps)))
    return f"{figures} ms between {len(gaps)} tokens (median / p99 / longest)"


async def beside_a_read(client: Client, adapter: str) -> str:
    """One stream follows another until the adapter has answered, so that all the read is seen."""
    read = asyncio.create_task(client.complete(client.body(ONE_TOKEN, adapter), 1))
    gaps: list[float] = []
    while not read.done():
        gaps += (await client.complete(client.body(STREAM, None), STREAM.output_tokens)).gaps
    return f"{adapter} answered in {read.result().first_token:.2f} s; meanwhile {describe(gaps)}"


async def main(url: str, *adapters: str) -> None:
    async with connect(url, timeout=120) as client:
        alone = await client.complete(client.body(STREAM, None), STREAM.output_tokens)
        print(f"Alone: {describe(list(alone.gaps))}")
        for adapter in adapters:
            print(await beside_a_read(client, adapter), flush=True)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
