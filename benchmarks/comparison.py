"""The GPU and CPU comparisons share these options, work folder and ways to measure a server."""

import argparse
import asyncio
import json
import math
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import uvloop

from app.cli.bench.client import connect
from app.cli.bench.load import Measurement
from app.cli.bench.neighbour import measure_neighbour
from app.cli.bench.report import latency_text
from app.cli.bench.result import Result
from app.cli.bench.workloads import BenchError, Workload
from benchmarks import results
from benchmarks.promotion import measure_promotion
from benchmarks.servers import ROOT, DetachedServer, python_path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_parser(
    doc: str | None, name: str, workloads: Sequence[Workload]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{name}",
        description=doc,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names = [workload.name for workload in workloads]
    add = parser.add_argument
    add("--workloads", nargs="+", choices=names, default=names)
    add("--sides", nargs="+", choices=["peer", "us"], default=["peer", "us"])
    add("--runs", type=int, default=3)
    add("--peer-runs", type=int, help="default: as --runs")
    add("--peer-warm-ups", type=int, help="whole runs that do not count, while the peer compiles")
    add(
        "--flags",
        action="append",
        help="more flags for loraplex, which then gets a column of its own; repeatable, "
        "as in --flags= --flags=--no-deterministic",
    )
    add(
        "--checkout",
        action="append",
        type=_checkout,
        metavar="FOLDER",
        help="run loraplex from this checkout, in a column of its own; repeatable, "
        "as in --checkout . --checkout ../before",
    )
    add("--missing", action="store_true", help="skip this sitting's finished runs and failed rows")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="start no run later")
    add(
        "--work",
        type=Path,
        default=Path(f"/dev/shm/loraplex-{name}"),
        help="keeps the models, logs and results of a sitting between calls; default: %(default)s",
    )
    add(
        "--out", type=Path, default=ROOT / "benchmarks" / "results", help=f"for {name}.json and .md"
    )
    add("--merge", nargs="+", type=Path, default=[], help="JSON results of other sittings to add")
    add("--ready-timeout", type=float, default=600, help="seconds; default: %(default)s")
    add("--timeout", type=float, default=90, help="seconds of silence that fail a request")
    return parser


def _checkout(text: str) -> Path:
    folder = Path(text).resolve()
    if not (folder / "app" / "__main__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of loraplex")
    return folder


def say(message: str) -> None:
    print(f"{datetime.now(UTC):%H:%M:%S} {message}", flush=True)


def loraplex_command(checkout: Path, arguments: Sequence[object]) -> list[object]:
    command = ["env", f"PYTHONPATH={python_path(checkout)}", sys.executable, "-m", "app", "serve"]
    fixed = ["--port", "{port}", "--served-model-name", "base", "--drain-delay", 0]
    return [*command, *arguments, *fixed]


class Comparison:
    """A comparison consists of all the calls of a script that share one work folder.

    Their rows of results accumulate, and are saved after every run.
    """

    def __init__(
        self,
        name: str,
        options: argparse.Namespace,
        hardware: str,
        shape: str = results.USUAL_SHAPE,
    ) -> None:
        self.options = options
        self.work: Path = options.work.resolve()
        self.failures: list[str] = []
        self._deadline: float = time.monotonic() + options.deadline
        self._hardware = hardware
        self._shape = shape
        self._files = [self.work / "results.json", options.out / f"{name}.json"]
        (self.work / "servers").mkdir(parents=True, exist_ok=True)
        if not (self.work / "id").exists():
            (self.work / "id").write_text(uuid.uuid4().hex[:8])
        self._id = (self.work / "id").read_text()
        self._rows = results.read([*filter(Path.exists, self._files), *options.merge])
        self._failed_file = self.work / "failed.json"
        self._failed_before = self._read_failed()
        # These rows, by column and workload, need no more runs from this call.
        self._failed = set(self._failed_before) if options.missing else set()
        self._rates = {
            row.key: row.result.runs
            for row in self._rows
            if row.sitting == self._id and options.missing
        }

    @property
    def columns(self) -> dict[str, tuple[Path, list[str]]]:
        """Return the columns that --checkout and --flags name, each with its checkout and flags."""
        columns = {}
        for checkout in self.options.checkout or [ROOT]:
            name = results.US if checkout == ROOT else f"{results.US} ({checkout.name})"
            for flags in self.options.flags or [""]:
                columns[f"{name} {flags}".strip()] = checkout, shlex.split(flags)
        return columns

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def server(self, name: str) -> DetachedServer:
        return DetachedServer(self.work / "servers" / name)

    def servers(self) -> list[DetachedServer]:
        """Return every server that any call has started."""
        return [DetachedServer(folder) for folder in sorted((self.work / "servers").iterdir())]

    def wanted(self, column: str, workloads: Sequence[Workload]) -> list[Workload]:
        """Return those of `workloads` that were asked for and still lack runs."""
        return [
            workload
            for workload in workloads
            if workload.name in self.options.workloads
            and (column, workload.name) not in self._failed
            and len(self._rates.get((column, workload.name), [])) < self._runs_for(column)
        ]

    def make(self, name: str, kind: str, *arguments: object) -> None:
        """Have make_model.py write the folder `name`, unless a call has done so before.

        It runs as a process of its own, so that this one never holds GPU memory.
        """
        if (self.work / name).exists():
            return
        partial = self.work / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        command = [sys.executable, "-m", "benchmarks.make_model", kind, partial, *arguments]
        subprocess.run(["env", f"PYTHONPATH={python_path(ROOT)}", *map(str, command)], check=True)
        partial.rename(self.work / name)
        say(f"wrote {self.work / name}")

    def measure_alone(
        self,
        column: str,
        server: DetachedServer,
        command: Sequence[object],
        workloads: Sequence[Workload],
    ) -> None:
        """Start a server, measure it and stop it."""
        if self.out_of_time:
            return
        say(f"starting {column}")
        server.start(command)
        try:
            if self.wait(column, server, workloads):
                for workload in workloads:
                    self.measure(workload, {column: server})
        finally:
            server.stop()

    def wait(self, column: str, server: DetachedServer, workloads: Sequence[Workload]) -> bool:
        """Say whether the server is ready by the deadline. If it never will be, its rows fail."""
        timeout = self.options.ready_timeout
        while server.starting and server.age < timeout:
            if self.out_of_time:
                return False
            time.sleep(0.1)
        if not server.ready:
            reason = f"was not ready within {timeout:g} s" if server.running else "has exited"
            self.fail(column, server, workloads, f"{server.folder.name} {reason}.")
            server.stop()
        return server.ready

    def measure(
        self, workload: Workload, servers: Mapping[str, DetachedServer], room: int = 0
    ) -> None:
        """Measure a workload on the server of each column, with one under load at a time.

        The servers warm up together. Then they take turns, a run each, so that a drift of the
        machine affects them alike. If `room` (the number of adapters that fit on the device) is
        given, `churn` is followed by the promotion measurement.
        """
        if self.out_of_time:
            return

        async def take_turns() -> None:
            turns = {
                column: self._runs(column, server, workload, room)
                for column, server in servers.items()
                if self.wanted(column, [workload])
            }
            try:
                await asyncio.gather(*(anext(runs, None) for runs in turns.values()))
                while due := [column for column in turns if self.wanted(column, [workload])]:
                    for column in due:
                        if self.out_of_time:
                            return
                        await anext(turns[column], None)
            finally:
                for runs in turns.values():
                    await runs.aclose()

        uvloop.run(take_turns())

    def fail(
        self, column: str, server: DetachedServer, workloads: Sequence[Workload], reason: str
    ) -> None:
        """Report a failure without raising it, so that the other rows are still measured."""
        keys = {(column, workload.name) for workload in workloads}
        self._failed |= keys
        self._failed_file.write_text(json.dumps(sorted(self._failed_before | self._failed)))
        self.failures.append(f"{column}, {', '.join(w.name for w in workloads)}: {reason}")
        say(f"FAILED {self.failures[-1]}\n{server.log_tail(15)}")
        self.options.out.mkdir(parents=True, exist_ok=True)
        with (self.options.out / "failures.log").open("a") as log:
            log.write(f"FAILED {self.failures[-1]}\n{server.log_tail(400)}\n\n")

    def finish(self) -> int:
        """Print the tables of throughput, and return the exit status."""
        self._save()
        print(f"\n{results.summary(self._rows)}")
        print(f"Latencies and notes are in {self._files[-1].with_suffix('.md')}.")
        for failure in self.failures:
            print(f"FAILED {failure}")
        return 1 if self.failures else 0

    def _runs_for(self, column: str) -> int:
        ours = column.startswith(results.US)
        return int(self.options.runs if ours else self.options.peer_runs or self.options.runs)

    async def _runs(
        self, column: str, server: DetachedServer, workload: Workload, room: int
    ) -> AsyncGenerator[None, None]:
        """Warm up for the first item. For each later one, make a run and save the row."""
        try:
            async with connect(server.url, timeout=self.options.timeout) as client:
                if workload.flood:  # A flood's runs are long, and are made in one go.
                    yield
                    result = await measure_neighbour(client, workload, self._runs_for(column))
                    self._record(column, server, result)
                    return
                earlier = self._rates.get((column, workload.name), [])
                measurement = Measurement(client, workload, earlier)
                await measurement.warm_up()
                if not column.startswith(results.US):
                    for _ in range(self.options.peer_warm_ups or 0):
                        await Measurement(client, workload).run()
                while self.wanted(column, [workload]):
                    yield
                    await measurement.run()
                    self._record(column, server, measurement.result())
                if room and workload.name == "churn":
                    promotion = await measure_promotion(client, workload, room)
                    self._record(column, server, measurement.result(), promotion)
        except BenchError as error:
            self.fail(column, server, [workload], str(error))

    def _record(
        self,
        column: str,
        server: DetachedServer,
        result: Result,
        promotion: dict[str, float] | None = None,
    ) -> None:
        # With LoRA on, vLLM counts its room for adapters among the weights.
        weights_alone = column.startswith(results.US) or not result.workload.adapters
        row = results.Row(
            column=column,
            result=result,
            hardware=self._hardware,
            shape=self._shape,
            sitting=self._id,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            ready_seconds=float((server.folder / "ready").read_text()),
            cold=server.noted("cold") is not None,
            shared_start=server.noted("shared-start") is not None,
            weight_bytes=server.weight_bytes if weights_alone else None,
            promotion=promotion,
            disturbed=any(other.starting for other in self.servers()),
        )
        self._rows = results.merge([*self._rows, row])
        self._rates[row.key] = result.runs
        self._save()
        if promotion is None and not self.wanted(column, [result.workload]):
            say(
                f"{column}, {result.workload.name}: {result.runs} tokens/s, first token "
                f"{latency_text(result.first_token_ms)} ms, between tokens "
                f"{latency_text(result.between_tokens_ms)} ms"
            )

    def _read_failed(self) -> set[tuple[str, str]]:
        if not self._failed_file.exists():
            return set()
        return {(column, name) for column, name in json.loads(self._failed_file.read_text())}

    def _save(self) -> None:
        for file in self._files:
            results.write(self._rows, file)
