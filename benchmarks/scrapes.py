"""The front end's CPU time for one scrape of /metrics/router, and for one of /metrics.

    python -m benchmarks.scrapes MODEL ADAPTER [--adapters 500]

It serves that many copies of the adapter and uses each once, so that all are on the device and have
series of their own. Then it scrapes at a router's pace. The time is that of the whole HTTP process,
less what the process uses while nobody scrapes it.
"""

import argparse
import http.client
import json
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from benchmarks.servers import DetachedServer
from engines.checkpoint import resolve_checkpoint

ROUTER_PATH = "/metrics/router"
INTERVALS = {ROUTER_PATH: 0.05, "/metrics": 1.0}
RUN_SECONDS = 10
RUNS = 5


class Scraper:
    def __init__(self, server: DetachedServer) -> None:
        self._connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        (self._front_end,) = psutil.Process(int((server.folder / "pid").read_text())).children()

    def call(self, path: str, body: str | None = None) -> str:
        self._connection.request("POST" if body else "GET", path, body)
        response = self._connection.getresponse()
        text = response.read().decode()
        if response.status != 200:
            sys.exit(f"{path} answered {response.status}: {text}")
        return text

    def idle_share(self) -> float:
        """Return the share of a core that the front end uses by itself."""
        began = self._cpu_seconds()
        time.sleep(RUN_SECONDS)
        return (self._cpu_seconds() - began) / RUN_SECONDS

    def milliseconds_a_scrape(self, path: str, idle_share: float) -> float:
        count = round(RUN_SECONDS / INTERVALS[path])
        began, cpu = time.monotonic(), self._cpu_seconds()
        for _ in range(count):
            self.call(path)
            time.sleep(INTERVALS[path])
        idle = idle_share * (time.monotonic() - began)
        return 1e3 * (self._cpu_seconds() - cpu - idle) / count

    def _cpu_seconds(self) -> float:
        times = self._front_end.cpu_times()
        return float(times.user + times.system)


def measure(scraper: Scraper, names: list[str]) -> None:
    for name in names:
        scraper.call("/v1/completions", json.dumps({"model": name, "prompt": "a", "max_tokens": 1}))
    series = scraper.call(ROUTER_PATH)
    if not all(name in series for name in names):
        sys.exit("Not all of the adapters fit on the device. Raise LORAPLEX_ADAPTER_MEMORY.")
    idle_share = median(scraper.idle_share() for _ in range(3))
    print("| Path | Bytes | CPU a scrape, ms: median | Least | Most |\n|---|---|---|---|---|")
    for path in INTERVALS:
        runs = [scraper.milliseconds_a_scrape(path, idle_share) for _ in range(RUNS)]
        figures = " | ".join(f"{pick(runs):.2f}" for pick in (median, min, max))
        print(f"| {path} | {len(scraper.call(path)):,} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--adapters", type=int, default=500)
    flags = parser.parse_args()
    names = [f"customer-{index:05}-support" for index in range(flags.adapters)]
    with TemporaryDirectory() as scratch:
        root, source = Path(scratch, "root"), shutil.copytree(flags.adapter, Path(scratch, "one"))
        for name in names:
            shutil.copytree(source, root / name, copy_function=os.link)
        server = DetachedServer(Path(scratch, "server"))
        serve = [sys.executable, "-m", "app", "serve", resolve_checkpoint(flags.model).resolve()]
        server.start([*serve, "--adapters", root, "--port", "{port}"])
        try:
            server.wait(600)
            measure(Scraper(server), names)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
