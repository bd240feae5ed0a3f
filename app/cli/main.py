"""This module is the entry point of the `loraplex` command."""

import os
import sys
from difflib import get_close_matches
from importlib import import_module
from typing import Annotated

import typer

from adapters.errors import LoraplexError
from app.cli.usage import UsageError

_COMMANDS = {
    "serve": ("app.cli.serve", "serve"),
    "doctor": ("app.cli.doctor.command", "doctor"),
    "bench": ("app.cli.bench.command", "bench"),
    "adapter": ("app.cli.adapter.command", "commands"),
}


def main() -> None:
    words = sys.argv[1:]
    if _implies_serve(words):
        words.insert(0, "serve")
    try:
        _build(words[0] if words else "")(words, prog_name="loraplex")
    except LoraplexError as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _implies_serve(words: list[str]) -> bool:
    """Return whether these are the arguments of vLLM's image, which has no subcommand.

    They begin with a flag or with MODEL. A mistyped command must not be taken for a Hub id, so a
    bare word is MODEL only if it is a folder or if a flag follows it.
    """
    if not words or words[0] in (*_COMMANDS, "--help", "--version"):
        return False
    first, *rest = words
    if first.startswith("-") or "/" in first or os.path.isdir(first):  # noqa: PTH112
        return True
    is_mistyped = bool(get_close_matches(first, _COMMANDS, cutoff=0.8))
    return not is_mistyped and bool(rest) and rest[0].startswith("-") and rest[0] != "--help"


def _build(chosen: str) -> typer.Typer:
    """Build the CLI. Only the chosen command is imported, but the help needs all of them."""
    cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    cli.callback()(_root)
    for name in [chosen] if chosen in _COMMANDS else _COMMANDS:
        path, attribute = _COMMANDS[name]
        module = import_module(path)
        command = getattr(module, attribute)
        if isinstance(command, typer.Typer):
            cli.add_typer(command, name=name)
        else:
            cli.command(name, cls=module.ServeCommand if name == "serve" else None)(command)
    return cli


def _print_version(value: bool) -> None:
    if value:
        from app.server import version

        print(f"loraplex {version()}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """An OpenAI-compatible server for one base model and very many LoRA adapters."""
