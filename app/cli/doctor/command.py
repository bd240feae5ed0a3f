"""This module defines the command `loraplex doctor`."""

import asyncio
from typing import TYPE_CHECKING, Annotated

import typer

from adapters.errors import LoraplexError
from adapters.sources.folders import printable
from app.cli.remote import ApiKey, Url, auth_headers, server_root

if TYPE_CHECKING:
    from app.cli.doctor.probe import Probe


def doctor(
    url: Url,
    api_key: ApiKey = None,
    clients: Annotated[
        int, typer.Option(min=2, max=256, metavar="N", help="How many requests to send together.")
    ] = 4,
) -> None:
    """Say whether a running server coalesces requests, and if not, why.

    Exits with 0 if it does, 1 if it does not, and 2 if that could not be told.
    """
    from app.cli.doctor.probe import run_probe
    from app.cli.doctor.verdict import judge

    try:
        probe = asyncio.run(run_probe(server_root(url), auth_headers(api_key), clients))
    except LoraplexError as error:
        typer.secho(f"Could not tell: {error}", fg="yellow", err=True)
        raise typer.Exit(2) from None
    typer.echo(_report(probe))
    verdict = judge(probe)
    typer.secho(verdict.headline, fg="green" if verdict.coalesces else "red", bold=True)
    for finding in verdict.findings:
        typer.echo(finding)
    raise typer.Exit(0 if verdict.coalesces else 1)


def _report(probe: "Probe") -> str:
    engine, tokens = probe.engine, len(probe.models) * probe.output_tokens
    names = ", ".join(printable(name) for name in dict.fromkeys(probe.models))
    lines = [
        f"Server  {probe.base} on {engine['device']}, {engine['dtype']}, {engine['engine']} engine",
        # An older server has no such label.
        *([f"Weights {printable(engine['quantization'])}"] if engine.get("quantization") else []),
        f"Load    {len(probe.models)} requests of {probe.prompt_tokens} tokens in and "
        f"{probe.output_tokens} out, to {names}",
        "",
        f"{'':12}{'seconds':>8}{'tokens/s':>10}{'passes':>8}{'requests/pass':>15}",
    ]
    for name, run in (("one by one", probe.alone), ("together", probe.together)):
        rate = tokens / run.seconds
        lines.append(f"{name:12}{run.seconds:8.2f}{rate:10.1f}{run.steps:8}{run.ratio:15.2f}")
    lines += ["", f"Coalescing ratio {probe.together.ratio:.2f}, speed-up {probe.speedup:.2f}x", ""]
    return "\n".join(lines)
