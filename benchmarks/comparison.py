"""The GPU and CPU comparisons share these options, work folder and ways to measure a server."""

import argparse
import shlex
import shutil
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import uvloop

from app.cli.bench.client import connect
from app.cli.bench.load import measure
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
    add(
        "--flags",
        action="append",
        help="more flags for loraplex, which then gets a column of its own; repeatable, "
        "as in --flags= --flags=--deterministic",
    )
    add(
        "--checkout",
        action="append",
        type=_checkout,
        metavar="FOLDER",
        help="run loraplex from this checkout, in a column of its own; repeatable, "
        "as in --checkout . --checkout ../before",
    )
    add("--missing", action="store_true", help="skip what this sitting has already measured")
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


class Comparison:
    """A comparison consists of all the calls of a script that share one work folder.

    Their rows of results accumulate, and are saved after every workload.
    """

    def __init__(self, name: str, options: argparse.Namespace, hardware: str) -> None:
        self.options = options
        self.work: Path = options.work.resolve()
        self.failures: list[str] = []
        self._hardware = hardware
        self._files = [self.work / "results.json", options.out / f"{name}.json"]
        self.work.mkdir(parents=True, exist_ok=True)
        if not (self.work / "id").exists():
            (self.work / "id").write_text(uuid.uuid4().hex[:8])
        self._id = (self.work / "id").read_text()
        self._rows = results.read([*filter(Path.exists, self._files), *options.merge])

    @property
    def variants(self) -> dict[str, tuple[Path, list[str]]]:
        """Return the name of each loraplex column, with its checkout and its extra flags."""
        variants = {}
        for checkout in self.options.checkout or [ROOT]:
            name = results.US if checkout == ROOT else f"{results.US} ({checkout.name})"
            for flags in self.options.flags or [""]:
                variants[f"{name} {flags}".strip()] = checkout, shlex.split(flags)
        return variants

    def server(self, name: str) -> DetachedServer:
        return DetachedServer(self.work / "servers" / name)

    def wanted(self, column: str, workloads: Sequence[Workload]) -> list[Workload]:
        done = {row.key for row in self._rows if row.sitting == self._id and self.options.missing}
        asked = self.options.workloads
        return [w for w in workloads if w.name in asked and (column, w.name) not in done]

    def make(self, name: str, kind: str, *arguments: object) -> None:
        """Have make_model.py write the folder `name`, unless a call has done so before.

        It runs as a process of its own, so that this one never holds GPU memory.
        """
        if (self.work / name).exists():
            return
        say(f"writing {self.work / name}")
        partial = self.work / f"{name}.partial"
        command = [sys.executable, ROOT / "benchmarks" / "make_model.py", kind, partial, *arguments]
        subprocess.run([str(word) for word in command], check=True)
        partial.rename(self.work / name)

    def run_loraplex(
        self,
        column: str,
        arguments: Sequence[object],
        workloads: Sequence[Workload],
        *,
        env: Mapping[str, str] | None = None,
        cold: bool = False,
        room: int = 0,
    ) -> None:
        """Start loraplex, measure it and stop it."""
        server = self.server(results.US)
        checkout, flags = self.variants[column]
        command = [sys.executable, "-m", "app", "serve", *arguments, "--port", "{port}"]
        command += ["--served-model-name", "base", "--drain-delay", 0, *flags]
        say(f"starting {column}")
        server.start(["env", f"PYTHONPATH={python_path(checkout)}", *command], env)
        try:
            self.measure(column, server, workloads, cold=cold, room=room)
        finally:
            server.stop()

    def measure(
        self,
        column: str,
        server: DetachedServer,
        workloads: Sequence[Workload],
        *,
        cold: bool = False,
        room: int = 0,
    ) -> bool:
        """Measure the workloads on `server`, and return whether all of them finished.

        If `room` (the number of adapters that fit on the device) is given, `churn` is followed by
        the promotion measurement.
        """
        try:
            ready = server.wait(self.options.ready_timeout)
            say(f"{server.folder.name} was ready in {ready} s")
            for workload in workloads:
                others = map(DetachedServer, server.folder.parent.iterdir())
                disturbed = any(other.running and not other.ready for other in others)
                result, promotion = uvloop.run(self._load(server, workload, room))
                row = results.Row(
                    column=column,
                    result=result,
                    hardware=self._hardware,
                    sitting=self._id,
                    time=datetime.now(UTC).isoformat(timespec="seconds"),
                    ready_seconds=ready,
                    cold=cold,
                    promotion=promotion,
                    disturbed=disturbed,
                )
                self._rows = results.merge([*self._rows, row])
                self._save()
                say(
                    f"{column}, {workload.name}: {result.runs} tokens/s, first token "
                    f"{latency_text(result.first_token_ms)} ms, between tokens "
                    f"{latency_text(result.between_tokens_ms)} ms"
                )
        except BenchError as error:
            self.fail(server, error)
            return False
        return True

    def fail(self, server: DetachedServer, error: BenchError) -> None:
        """Report a failure without raising it, so that the other servers are still measured."""
        self.failures.append(f"{server.folder.name}: {error}")
        say(f"FAILED {self.failures[-1]}\n{server.log_tail()}")
        self.options.out.mkdir(parents=True, exist_ok=True)
        shutil.copy(server.folder / "log", self.options.out / f"{server.folder.name}.log")

    def finish(self) -> int:
        """Print the tables, and return the exit status."""
        self._save()
        print(f"\n{results.markdown(self._rows)}")
        for failure in self.failures:
            print(f"FAILED {failure}")
        return 1 if self.failures else 0

    async def _load(
        self, server: DetachedServer, workload: Workload, room: int
    ) -> tuple[Result, dict[str, float] | None]:
        async with connect(server.url, timeout=self.options.timeout) as client:
            method = measure_neighbour if workload.flood else measure
            result = await method(client, workload, self.options.runs)
            if room and workload.name == "churn":
                try:
                    return result, await measure_promotion(client, workload, room)
                except BenchError as error:
                    self.fail(server, error)
            return result, None

    def _save(self) -> None:
        for file in self._files:
            results.write(self._rows, file)
