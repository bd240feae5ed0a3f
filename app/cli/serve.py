"""This module is `loraplex serve`. Its help is generated from the fields of `Settings`.

Typer only writes that help. `app.cli.vllm` reads the words, because they may be vLLM's.
"""

import inspect
import logging
import os
import sys
from typing import Annotated, Any, Literal, cast, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from app.cli.vllm.translation import translate
from app.observability.logs import configure_logs
from app.runtime.engine_choice import engine_factory, make_engine
from app.settings import Settings, flag_name

__all__ = ["ServeCommand", "make_engine", "serve"]

log = logging.getLogger("loraplex")


def serve(context: typer.Context, **_: Any) -> None:
    """Serve a base model and its LoRA adapters over the OpenAI API.

    Each flag is also a variable, such as LORAPLEX_ADMIN_KEY for --admin-key. The flag wins. A
    switch also has a --no- form. vLLM's flags and its --config FILE work too: docs/from-vllm.md.
    """
    configure_logs()
    translation = translate(context.args)
    settings = translation.settings
    # These lines come before the level is set, so that a translated level cannot hide them.
    configure_logs(settings.log_format)
    for note in translation.notes:
        log.info("%s", note)
    configure_logs(settings.log_format, settings.log_level)
    os.environ.update(translation.variables)
    if not sys.stderr.isatty() or settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from app.runtime.process import run
    from app.server import Server

    with engine_factory(settings.engine) as factory:
        status = run(Server(settings, factory))
    raise typer.Exit(status)


class ServeCommand(TyperCommand):
    """This leaves the words unparsed in `context.args`, and writes the help as plain text."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # vLLM also has `-h` and `--help=TOPIC`.
        wants_help = any(word == "-h" or word.partition("=")[0] == "--help" for word in args)
        super().parse_args(ctx, ["--help"] if wants_help else [])
        ctx.args = args
        return args

    def format_help(self, ctx: Any, formatter: Any) -> None:
        # Typer's own tables cut long names short on a terminal of 80 columns.
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        groups: dict[str, list[tuple[str, str]]] = {}
        for name, field in Settings.model_fields.items():
            extra = cast(dict[str, Any], field.json_schema_extra or {"group": "Model"})
            groups.setdefault(extra["group"], []).append((_usage(name, field), _help(field)))
        for group, rows in groups.items():
            with formatter.section(group):
                formatter.write_dl(rows, col_max=26)


def _usage(name: str, field: FieldInfo) -> str:
    if name == "model":
        return "MODEL"
    # An optional choice is a union of a `Literal` and None.
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    metavar = "|".join(choices) or cast(dict[str, Any], field.json_schema_extra)["metavar"]
    return f"{flag_name(name)} {metavar}" if metavar else flag_name(name)


def _help(field: FieldInfo) -> str:
    text = str(field.description)
    if field.annotation is bool:
        return f"{text} Default: {'on' if field.default else 'off'}."
    if get_origin(field.annotation) is list:
        return f"{text} Repeatable."
    if field.is_required() or field.default in (None, {}):
        return text
    return f"{text} Default: {field.default}."


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Declare one setting to Typer, for the usage line and for programs that list the flags."""
    flag = flag_name(name)
    annotation: Any = Annotated[str | None, typer.Option(flag)]
    if name == "model":
        annotation = Annotated[str | None, typer.Argument(metavar="MODEL")]
    elif field.annotation in (bool, bool | None):
        annotation = Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}")]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_parameters = [
    inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
    *(_parameter(name, field) for name, field in Settings.model_fields.items()),
]
serve.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
