"""This module formats results as tables for the terminal."""

from rich import box
from rich.table import Table

from app.cli.bench.load import BUSY_CLIENT
from app.cli.bench.result import Latency, NeighbourResult, QuietResult, Result

QUIET_HEADINGS = ("Quiet client", "Requests", "First token", "Longest", "Between tokens", "Failed")
FLOOD_HEADINGS = ("Flood", "Answered", "Tokens", "Slowest answer", "Failed")


def latency_text(latency: Latency | None) -> str:
    if latency is None:
        return "-"
    return f"{_ms_text(latency.median)} / {_ms_text(latency.p99)}"


def _ms_text(ms: float | None) -> str:
    return "-" if ms is None else f"{ms:,.{0 if ms >= 100 else 1}f}"


def _failures_text(failures: dict[str, int]) -> str:
    return ", ".join(f"{kind} ({count:,})" for kind, count in failures.items() if count) or "0"


def quiet_rows(neighbour: NeighbourResult) -> list[list[str]]:
    """Return the cells that go under `QUIET_HEADINGS`."""

    def row(name: str, quiet: QuietResult) -> list[str]:
        return [
            name,
            f"{quiet.requests:,}",
            latency_text(quiet.first_token_ms),
            _ms_text(quiet.longest_first_token_ms),
            latency_text(quiet.between_tokens_ms),
            _failures_text({"no first token": quiet.no_first_token, **quiet.failures}),
        ]

    return [row("alone", neighbour.alone), row("in the flood", neighbour.beside)]


def flood_rows(neighbour: NeighbourResult) -> list[list[str]]:
    """Return the cells that go under `FLOOD_HEADINGS`."""
    return [
        [
            part.name,
            f"{part.answered:,}",
            f"{part.output_tokens:,}",
            _ms_text(part.slowest_answer_ms),
            _failures_text(part.failures),
        ]
        for part in neighbour.flood
    ]


def caveats(result: Result) -> list[str]:
    """Return the reasons why this result may mislead."""
    notes = []
    if result.client_cpu > BUSY_CLIENT:
        notes.append(f"the client used {result.client_cpu:.0%} of a core and may be the limit")
    if result.tokens_per_chunk > 1.2:
        notes.append(f"chunks held {result.tokens_per_chunk:.1f} tokens, so gaps span several")
    if result.neighbour:
        notes += _neighbour_caveats(result.neighbour)
    return [f"{result.workload.name}: {note}" for note in notes]


def _neighbour_caveats(neighbour: NeighbourResult) -> list[str]:
    notes = []
    if abandoned := neighbour.alone.no_first_token + neighbour.beside.no_first_token:
        notes.append(
            f"the quiet client gave up waiting for {abandoned:,} of its first tokens, "
            "so its times are lower bounds"
        )
    if (requests := neighbour.beside.requests) < 100:
        notes.append(f"the p99 in the flood rests on too few requests ({requests})")
    for part in neighbour.flood:
        if not part.answered:
            notes.append(f"no request with {part.name} was answered ({part.last_failure})")
    return notes


def tables(results: list[Result]) -> list[Table]:
    """Return one table for the workloads without a flood, and two for each of the others."""
    plain = [result for result in results if result.neighbour is None]
    made = [_throughput_table(plain)] if plain else []
    for result in results:
        if result.neighbour:
            name, rate = result.workload.name, f"{result.tokens_per_second:,.1f}"
            times = f"{name}: times are in ms, and pairs are median / p99."
            made.append(_table(QUIET_HEADINGS, quiet_rows(result.neighbour), times))
            total = f"{name}: the flood got {rate} tokens/s."
            made.append(_table(FLOOD_HEADINGS, flood_rows(result.neighbour), total))
    return made


def _throughput_table(results: list[Result]) -> Table:
    headings = ("Workload", "Clients", "Adapters", "Tokens/s", "First token", "Between tokens")
    rows = [
        [
            result.workload.name,
            str(result.workload.clients),
            str(result.workload.adapters),
            f"{result.tokens_per_second:,.1f}",
            latency_text(result.first_token_ms),
            latency_text(result.between_tokens_ms),
        ]
        for result in results
    ]
    return _table(headings, rows, "Times are in ms: median / p99.")


def _table(headings: tuple[str, ...], rows: list[list[str]], caption: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, caption=caption)
    table.add_column(headings[0])
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*row)
    return table
