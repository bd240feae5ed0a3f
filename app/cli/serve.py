"""This module is `loraplex serve`. Its flags are generated from the fields of `Settings`."""

import inspect
import os
import sys
from typing import Annotated, Any, Literal, cast, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from app.observability.logs import configure_logs
from app.runtime.engine_choice import engine_factory, make_engine
from app.settings import Settings, flag_name

__all__ = ["make_engine", "serve"]


def serve(**flags: Any) -> None:
    """Serve a base model and its LoRA adapters over the OpenAI API.

    Each flag is also a variable, such as LORAPLEX_ADMIN_KEY for --admin-key. The flag wins.
    """
    configure_logs()
    settings = Settings.from_flags(**{k: v for k, v in flags.items() if v not in (None, [])})
    configure_logs(settings.log_format, settings.log_level)
    if not sys.stderr.isatty() or settings.log_format == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from app.runtime.process import run
    from app.server import Server

    with engine_factory(settings.engine) as factory:
        status = run(Server(settings, factory))
    raise typer.Exit(status)


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Return the Typer parameter for one setting.

    Typer only collects text, with None for a flag that was left out. `Settings` parses and checks
    it.
    """
    kind: Any = str
    if name == "model":
        option = typer.Argument(metavar="MODEL", help=field.description, show_default=False)
    else:
        extra = cast(dict[str, Any], field.json_schema_extra)
        flag, text, metavar = flag_name(name), field.description, extra["metavar"]
        if field.annotation in (bool, bool | None):
            kind, flag = bool, f"{flag}/--no-{flag[2:]}"
            if field.default is not None:
                text = f"{text} Default: {'on' if field.default else 'off'}."
        elif get_origin(field.annotation) is list or name == "api_key":
            kind, text = list[str], f"{text} Repeatable."
        elif field.default not in (None, {}):
            text = f"{text} Default: {field.default}."
        if get_origin(field.annotation) is Literal:
            text, metavar = f"{', '.join(get_args(field.annotation))}: {text}", "CHOICE"
        option = typer.Option(
            flag, help=text, metavar=metavar, rich_help_panel=extra["group"], show_default=False
        )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


_parameters = [_parameter(name, field) for name, field in Settings.model_fields.items()]
serve.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
