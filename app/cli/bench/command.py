"""This module defines the command `loraplex bench`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from app.cli.bench.workloads import FIRST_TOKEN, WORKLOADS, BenchError
from app.cli.remote import ApiKey, Url, server_root


def _size(text: str, minimum: int = 1, *names: str) -> Any:
    panel = "Changes to each workload"
    return typer.Option(*names, help=text, min=minimum, metavar="N", rich_help_panel=panel)


def bench(
    url: Url,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"Repeatable: {', '.join(WORKLOADS)}. The default is custom: 8 clients send 16 "
            "requests of 128 tokens in and 32 out to the base model.",
        ),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="The median counts.")] = 3,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the results here.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="Silence that fails a request.")
    ] = 120,
    api_key: ApiKey = None,
    adapter_pattern: Annotated[
        str | None,
        typer.Option(metavar="GLOB", help="Which of the server's adapters to use, such as '*'."),
    ] = None,
    clients: Annotated[int | None, _size("Requests in flight.")] = None,
    requests: Annotated[int | None, _size("Requests in a run; at least one a client.")] = None,
    input_tokens: Annotated[int | None, _size("Tokens in a prompt.")] = None,
    output_tokens: Annotated[int | None, _size("Tokens in a choice.")] = None,
    n: Annotated[int | None, _size("Choices in a request.", 1, "--n", "-n")] = None,
    adapters: Annotated[int | None, _size("Adapters in use; 0 is the base model.", 0)] = None,
    zipf: Annotated[float | None, _size("Skew of the adapters' traffic; 0 is even.", 0)] = None,
    vocab_size: Annotated[
        int | None, _size("Prompts use ids below this. Default: 32,000.", FIRST_TOKEN + 2)
    ] = None,
) -> None:
    """Measure the throughput and latency of any OpenAI-compatible server."""
    import msgspec
    import uvloop
    from rich.console import Console

    from app.cli.bench.client import connect
    from app.cli.bench.load import measure
    from app.cli.bench.neighbour import measure_neighbour
    from app.cli.bench.report import caveats, tables
    from app.cli.bench.result import Result

    names = workload or ["custom"]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise BenchError(
            f"No workload is named {unknown[0]!r}; choose from {', '.join(WORKLOADS)}."
        )
    changes: dict[str, Any] = {
        "clients": clients,
        "requests": requests,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "n": n,
        "adapters": adapters,
        "pattern": adapter_pattern,
        "zipf": zipf,
        "vocab_size": vocab_size,
    }
    changes = {field: value for field, value in changes.items() if value is not None}
    chosen = [replace(WORKLOADS[name], **changes) for name in names]
    chosen = [replace(each, requests=max(each.requests, each.clients)) for each in chosen]
    if json and (json.is_dir() or not json.parent.is_dir()):
        raise BenchError(f"--json {json} must name a file in a folder that exists.")
    root = server_root(url)
    results: list[Result] = []

    def save(file: Path) -> None:
        report = msgspec.json.encode({"url": root, "results": results})
        try:
            file.write_bytes(msgspec.json.format(report) + b"\n")
        except OSError as error:
            raise BenchError(f"Cannot write {file}: {error.strerror}.") from error

    async def run() -> None:
        async with connect(root, api_key, timeout) as client:
            for each in chosen:
                client.adapters_for(each)  # Missing adapters must fail before any workload runs.
            for each in chosen:
                print(f"Running {each.name}...", file=sys.stderr)
                method = measure_neighbour if each.flood else measure
                results.append(await method(client, each, runs))
                if json:
                    save(json)

    try:
        uvloop.run(run())
    finally:
        for table in tables(results):
            Console().print(table)
        for result in results:
            for note in caveats(result):
                print(f"Note on {note}.", file=sys.stderr)
