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
USUAL_SHAPE = "7b"
# These are estimated upper bounds for the 7B shape in bf16, in tokens a second. They count the
# GEMMs of prefill, plus each decode step's GEMMs, KV reads and bytes of distinct adapters. That of
# `long` also counts the attention of prefill, at cuDNN's speed.
H200_LIMITS = {
    "base": 6700,
    "single": 255,
    "mixed": 6400,
    "ranks": 6100,
    "churn": 6400,
    "fanout": 6900,
    "long": 290,
}
WITHOUT_ADAPTERS = {"single": "single-base", "mixed": "base"}
"""Each of these workloads has a twin that sends the same load to the base model."""


class Row(Struct, frozen=True, kw_only=True, omit_defaults=True):
    column: str
    """The column is the server's name, then any format, other checkout or extra flags."""
    result: Result
    hardware: str
    shape: str = USUAL_SHAPE
    """On a GPU, this names the model as shapes.py does."""
    sitting: str
    """Rows with the same id were measured on one machine with one build of the model."""
    time: str
    ready_seconds: float
    cold: bool = False
    """This is true if the server started with empty compiler caches."""
    shared_start: bool = False
    """This is true if others started at the same time, so `ready_seconds` is an upper bound."""
    weight_bytes: int | None = None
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


def pairs(names: list[str]) -> list[tuple[str, str]]:
    """Return the columns to compare: loraplex with its peers, then its variants with its default.

    A peer in a format, such as `vLLM FP8`, is compared with loraplex in that format. So is
    a column that adds flags to a format.
    """
    found = []
    for peer in (name for name in names if not name.startswith(US)):
        _, _, variant = peer.partition(" ")
        alike = [name for name in names if variant and name.startswith(f"{US} {variant}")]
        alike = [name for name in alike if " --" not in name]
        found += [(name, peer) for name in alike or [US] if name in names]
    for name in (name for name in names if name.startswith(US) and name != US):
        without_flags, _, flags = name.partition(" --")
        default = without_flags if flags and without_flags in names else US
        if default in names:
            found.append((name, default))
    return found


def without_floods(rows: list[Row]) -> list[Row]:
    """Return the rows that measure throughput. A flood's rate is not compared with theirs."""
    return [row for row in rows if row.result.neighbour is None]


def summary(rows: list[Row]) -> str:
    """Return the tables of throughput alone."""
    if not (plain := without_floods(rows)):
        return ""
    return "\n\n".join(["Output tokens a second:", _throughput(plain), *_ratios(plain)])


def markdown(rows: list[Row]) -> str:
    if not rows:
        return "Nothing has been measured.\n"
    parts = []
    if plain := without_floods(rows):
        parts += [summary(plain), "Median / p99, in ms:", _latency(plain)]
    for workload in dict.fromkeys(row.key[1] for row in rows if row.result.neighbour):
        parts += _neighbour(workload, [row for row in rows if row.key[1] == workload])
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in _notes(rows))]) + "\n"


def _throughput(rows: list[Row]) -> str:
    names = columns(rows)
    limits = any(row.key[1] in H200_LIMITS and row.shape == USUAL_SHAPE for row in rows)
    found = {row.key: row for row in rows}
    lines = [["Workload", *names, *["bf16 limit on an H200"] * limits]]
    for workload in dict.fromkeys(row.key[1] for row in rows):
        line = [f"`{workload}`", *(_rate(found.get((name, workload))) for name in names)]
        if limits:
            line.append(f"{H200_LIMITS[workload]:,}" if workload in H200_LIMITS else "-")
        lines.append(line)
    if sizes := {row.column: row.weight_bytes for row in rows if row.weight_bytes}:
        cells = [f"{sizes[name] / 2**30:.1f}" if name in sizes else "-" for name in names]
        lines.append(["Weights, GiB", *cells, *["-"] * limits])
    starts = [_ready([row for row in rows if row.column == name]) for name in names]
    lines.append(["Ready, s", *starts, *["-"] * limits])
    return table(lines)


def _ready(rows: list[Row]) -> str:
    """Describe the cold start of a column if it had one, and otherwise its slowest start."""
    row = max(rows, key=lambda row: (row.cold, row.ready_seconds))
    seconds = f"{row.ready_seconds:.0f}"
    if row.shared_start:
        return f"at most {seconds}"
    return f"{seconds}, cold" if row.cold else seconds


def _ratios(rows: list[Row]) -> list[str]:
    found = {row.key: row for row in rows}
    workloads = list(dict.fromkeys(row.key[1] for row in rows))
    same = {name: name for name in workloads}
    lines = []
    for ours, theirs in pairs(columns(rows)):
        matches = {f"{ours} / {theirs}": same}
        if not theirs.startswith(US):
            matches[f"{ours} / {theirs} with no adapter"] = WITHOUT_ADAPTERS
        for title, match in matches.items():
            cells = [
                _ratio(found.get((ours, name)), found.get((theirs, match.get(name, ""))))
                for name in workloads
            ]
            if set(cells) != {"-"}:
                lines.append([title, *cells])
    head = ["Ratio", *(f"`{name}`" for name in workloads)]
    return [table([head, *lines])] if lines else []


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
    return table(lines)


def _neighbour(workload: str, rows: list[Row]) -> list[str]:
    quiet, flood = [["Server", *QUIET_HEADINGS]], [["Server", *FLOOD_HEADINGS]]
    for row in rows:
        assert row.result.neighbour
        quiet += [[row.column, *cells] for cells in quiet_rows(row.result.neighbour)]
        flood += [[row.column, *cells] for cells in flood_rows(row.result.neighbour)]
    rates = ", ".join(f"{_rate(row)} from {row.column}" for row in rows)
    return [
        f"`{workload}`, in ms; pairs are median / p99:",
        table(quiet),
        f"The flood's output tokens a second: {rates}.",
        table(flood),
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
    if row.shared_start:
        return f"at most {seconds} (others started meanwhile)"
    return f"{seconds} (cold caches)" if row.cold else seconds


def table(lines: list[list[str]]) -> str:
    head, *body = lines
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *body])


if __name__ == "__main__":
    print(markdown(read(map(Path, sys.argv[1:]))), end="")
