"""This module keeps measured rows in a JSON file, and makes Markdown tables of them.

python -m benchmarks.results FILE...    # print the tables; the newest of equal rows counts
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from app.cli.bench.report import (
    FLOOD_HEADINGS,
    QUIET_HEADINGS,
    caveats,
    flood_rows,
    latency_text,
    quiet_rows,
)
from app.cli.bench.result import Result
from app.cli.bench.workloads import WORKLOADS

US = "loraplex"
# These are estimated upper bounds for the 7B shape, in tokens a second. They count the GEMMs of
# prefill, plus each decode step's GEMMs, KV reads and bytes of distinct adapters.
H200_LIMITS = {
    "base": 6700,
    "single": 255,
    "mixed": 6400,
    "ranks": 6100,
    "churn": 6400,
    "fanout": 6900,
}


class Row(Struct, frozen=True, kw_only=True, omit_defaults=True):
    column: str
    """The column is the peer's name, or `loraplex` with any other checkout and extra flags."""
    result: Result
    hardware: str
    sitting: str
    """Rows with the same id were measured on one machine with one build of the model."""
    time: str
    ready_seconds: float
    cold: bool = False
    """This is true if the server started with empty compiler caches."""
    promotion: dict[str, float] | None = None
    disturbed: bool = False
    """This is true if another server was starting during the measurement."""

    @property
    def key(self) -> tuple[str, str]:
        return self.column, self.result.workload.name


def read(paths: Iterable[Path]) -> list[Row]:
    return merge(
        row for path in paths for row in msgspec.json.decode(path.read_bytes(), type=list[Row])
    )


def merge(rows: Iterable[Row]) -> list[Row]:
    """Return the newest row of each column and workload, in the workloads' order."""
    newest = {row.key: row for row in sorted(rows, key=lambda row: row.time)}
    order = list(WORKLOADS)
    return sorted(newest.values(), key=lambda row: (order.index(row.key[1]), row.column))


def write(rows: list[Row], path: Path) -> None:
    """Write the JSON file and the Markdown beside it. A killed run leaves neither half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    files = {
        path: msgspec.json.format(msgspec.json.encode(rows), indent=1) + b"\n",
        path.with_suffix(".md"): markdown(rows).encode(),
    }
    for file, content in files.items():
        partial = file.with_suffix(".partial")
        partial.write_bytes(content)
        partial.replace(file)


def columns(rows: list[Row]) -> list[str]:
    """Return the column names: loraplex first, then its variants, then the peer."""
    return sorted({row.column for row in rows}, key=lambda name: (not name.startswith(US), name))


def without_floods(rows: list[Row]) -> list[Row]:
    """Return the rows that measure throughput. A flood's rate is not compared with theirs."""
    return [row for row in rows if row.result.neighbour is None]


def markdown(rows: list[Row]) -> str:
    if not rows:
        return "Nothing has been measured.\n"
    parts = []
    if plain := without_floods(rows):
        parts += ["Output tokens a second:", _throughput(plain)]
        parts += ["Median / p99, in ms:", _latency(plain)]
    for workload in dict.fromkeys(row.key[1] for row in rows if row.result.neighbour):
        parts += _neighbour(workload, [row for row in rows if row.key[1] == workload])
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in _notes(rows))]) + "\n"


def _throughput(rows: list[Row]) -> str:
    names = columns(rows)
    others = [name for name in names if name != US] if US in names else []
    # The ratios compare loraplex with each peer, and each variant of loraplex with the default.
    pairs = [(name, US) if name.startswith(US) else (US, name) for name in others]
    limits = any(row.key[1] in H200_LIMITS for row in rows)
    found = {row.key: row for row in rows}
    head = ["Workload", *names, *(f"{a} / {b}" for a, b in pairs)]
    if limits:
        head.append("Limit on an H200")
    lines = [head]
    for workload in dict.fromkeys(row.key[1] for row in rows):
        line = [f"`{workload}`"]
        line += [_rate(found.get((name, workload))) for name in names]
        line += [_ratio(found.get((a, workload)), found.get((b, workload))) for a, b in pairs]
        if limits:
            line.append(f"{H200_LIMITS[workload]:,}" if workload in H200_LIMITS else "-")
        lines.append(line)
    return _table(lines)


def _rate(row: Row | None) -> str:
    if row is None:
        return "-"
    rate = row.result.tokens_per_second
    return f"{rate:,.{0 if rate >= 100 else 1}f}"


def _ratio(ours: Row | None, theirs: Row | None) -> str:
    if ours is None or theirs is None:
        return "-"
    ratio = f"{ours.result.tokens_per_second / theirs.result.tokens_per_second:.2f}"
    return ratio if ours.sitting == theirs.sitting else f"({ratio}, from two sittings)"


def _latency(rows: list[Row]) -> str:
    lines = [["Workload", "Server", "First token", "Between tokens", "Runs"]]
    for row in rows:
        result = row.result
        times = map(latency_text, (result.first_token_ms, result.between_tokens_ms))
        lines.append([f"`{result.workload.name}`", row.column, *times, str(len(result.runs))])
    return _table(lines)


def _neighbour(workload: str, rows: list[Row]) -> list[str]:
    quiet, flood = [["Server", *QUIET_HEADINGS]], [["Server", *FLOOD_HEADINGS]]
    for row in rows:
        assert row.result.neighbour
        quiet += [[row.column, *cells] for cells in quiet_rows(row.result.neighbour)]
        flood += [[row.column, *cells] for cells in flood_rows(row.result.neighbour)]
    rates = ", ".join(f"{_rate(row)} from {row.column}" for row in rows)
    return [
        f"`{workload}`, in ms; pairs are median / p99:",
        _table(quiet),
        f"The flood's output tokens a second: {rates}.",
        _table(flood),
    ]


def _notes(rows: list[Row]) -> Iterable[str]:
    for name in columns(rows):
        own = [row for row in rows if row.column == name]
        hardware = " and ".join(dict.fromkeys(row.hardware for row in own))
        starts = dict.fromkeys(_start_time(row) for row in own)
        yield f"{name}: {hardware}; its servers were ready in {', '.join(starts)}."
        for row in own:
            if row.promotion:
                yield (
                    f"{name}: promoting an adapter from host memory adds "
                    f"{row.promotion['added_ms']} ms to a first token of "
                    f"{row.promotion['from_device_ms']} ms."
                )
            if row.disturbed:
                yield f"{name}, {row.key[1]}: another server was starting meanwhile."
            yield from (f"{name}, {note}." for note in caveats(row.result))


def _start_time(row: Row) -> str:
    seconds = f"{row.ready_seconds:.0f} s"
    return f"{seconds} (cold caches)" if row.cold else seconds


def _table(lines: list[list[str]]) -> str:
    head, *body = lines
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *body])


if __name__ == "__main__":
    print(markdown(read(map(Path, sys.argv[1:]))), end="")
