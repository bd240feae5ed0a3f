"""Measure how a running stream fares while the server reads an adapter from its folder.

python -m benchmarks.cold_read URL ADAPTER...    # adapters that the server has not read yet
"""

import asyncio
import statistics
import sys
from dataclasses import replace
from itertools import accumulate

import uvloop

from app.cli.bench.client import Client, connect
from app.cli.bench.workloads import CUSTOM

STREAM = replace(CUSTOM, input_tokens=8, output_tokens=1500)
ONE_TOKEN = replace(STREAM, output_tokens=1)


def describe(gaps: list[float]) -> str:
    middle, p99 = statistics.median(gaps), statistics.quantiles(gaps, n=100, method="inclusive")[-1]
    figures = " / ".join(f"{1000 * gap:.1f}" for gap in (middle, p99, max(gaps)))
    return f"{figures} ms between {len(gaps)} tokens (median / p99 / longest)"


async def beside_a_read(client: Client, adapter: str) -> str:
    began = asyncio.Event()
    body = client.body(STREAM, None)
    stream = asyncio.create_task(client.complete(body, STREAM.output_tokens, lambda _: began.set()))
    await began.wait()
    seconds = (await client.complete(client.body(ONE_TOKEN, adapter), 1)).first_token
    gaps = list((await stream).gaps)
    meanwhile = [
        gap for gap, end in zip(gaps, accumulate(gaps), strict=True) if end - gap < seconds
    ]
    return f"{adapter} answered in {seconds:.2f} s; meanwhile {describe(meanwhile)}"


async def main(url: str, *adapters: str) -> None:
    async with connect(url, timeout=120) as client:
        alone = await client.complete(client.body(STREAM, None), STREAM.output_tokens)
        print(f"Alone: {describe(list(alone.gaps))}")
        for adapter in adapters:
            print(await beside_a_read(client, adapter), flush=True)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
