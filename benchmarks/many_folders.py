"""What an --adapters folder with very many subfolders costs the front end.

python -m benchmarks.many_folders MODEL ADAPTER [--folders 10000] [--per-run N]
"""

import argparse
import asyncio
import gc
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import uvloop

from app.generation.tokenizer import Tokenizer
from app.serving.registry import Registry
from app.settings import Settings
from engines.checkpoint import resolve_checkpoint
from engines.native.client import NativeEngine
from engines.protocol import EngineConfig

HOST_BUDGET = 64 * 2**20
WATCHED_SECONDS = 15


async def seconds_until(condition: Callable[[], bool]) -> float:
    began = time.perf_counter()
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return time.perf_counter() - began


async def measure(model: Path, adapter: Path, root: Path, new: str) -> None:
    config = EngineConfig(model=str(model), device="cpu", adapter_host_memory=HOST_BUDGET)
    engine = NativeEngine(config, lambda event: None)
    registry = Registry(Settings(model="base", adapters=[root]), engine, Tokenizer(model, False))
    await engine.start()
    try:
        process = psutil.Process()
        memory, began = process.memory_info().rss, time.perf_counter()
        await registry.start()
        print(f"start-up: {1e3 * (time.perf_counter() - began):.0f} ms")
        print(f"front end's memory: +{(process.memory_info().rss - memory) / 2**20:.1f} MiB")
        gc.freeze()  # The server does the same once it is ready.

        cpu, on_loop = time.process_time(), time.thread_time()
        await asyncio.sleep(WATCHED_SECONDS)
        shares = (time.process_time() - cpu, time.thread_time() - on_loop)
        print("watching: {:.1%} of a core, {:.1%} on the event loop".format(
            *(share / WATCHED_SECONDS for share in shares)
        ))  # fmt: skip

        delays, end = [], time.perf_counter() + WATCHED_SECONDS
        while (began := time.perf_counter()) < end:
            await asyncio.sleep(0.001)
            delays.append(time.perf_counter() - began)
        print(f"a 1 ms timer takes: at most {1e3 * max(delays):.0f} ms")

        noticed = []
        for _ in range(5):
            shutil.copytree(adapter, root / new)
            noticed.append(await seconds_until(lambda: new in registry.names()))
            shutil.rmtree(root / new)
            noticed.append(await seconds_until(lambda: new not in registry.names()))
        print(f"a new or deleted folder is listed after: at most {max(noticed):.2f} s")

        names, peak = registry.names()[:200], 0
        for name in names:
            ref = await registry.resolve(name, None)
            assert ref
            await engine.load_adapter(ref)
            peak = max(peak, engine.load.host_bytes)
        print(f"host tier over {len(names)} adapters: {peak / HOST_BUDGET:.0%} of its budget")

        lookups = []
        for _ in range(1000):
            began = time.perf_counter()
            await registry.resolve(names[-1], None)
            lookups.append(time.perf_counter() - began)
        print(f"a request's look at its folder: median {1e3 * median(lookups):.2f} ms")
    finally:
        await registry.close()
        await engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--folders", type=int, default=10_000)
    parser.add_argument("--per-run", type=int, help="nest the adapters, this many in each parent")
    flags = parser.parse_args()
    with TemporaryDirectory() as scratch:
        root, source = Path(scratch, "root"), shutil.copytree(flags.adapter, Path(scratch, "one"))
        for index in range(flags.folders):
            parent = f"run-{index // flags.per_run:05}/" if flags.per_run else ""
            shutil.copytree(source, root / f"{parent}adapter-{index:05}", copy_function=os.link)
        uvloop.run(measure(resolve_checkpoint(flags.model), source, root, f"{parent}new"))


if __name__ == "__main__":
    main()
