"""This module defines the commands `loraplex adapter inspect`, `convert`, `verify` and `push`."""

import asyncio
import json
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from adapters.errors import AdapterError, LoraplexError
from adapters.sources.files import find_files, read_json
from adapters.sources.folders import absolute
from adapters.sources.hub import fetch_adapter
from app.cli.remote import AdminKey, ApiKey, Url, auth_headers, server_root

if TYPE_CHECKING:
    from app.cli.adapter.describe import Description

commands = typer.Typer(no_args_is_help=True, help="Inspect, convert, verify and push adapters.")

PROMPTS = (
    "Write a poem about the rain.",
    "What is the capital of France?",
    "Summarise this: the meeting moved to Friday because the report was late.",
    "def fibonacci(n):",
)
_MODEL_HELP = "The base model: a Hugging Face id or a folder."
Source = Annotated[str, typer.Argument(metavar="PATH", help="An adapter's folder or Hub id.")]


@commands.command()
def inspect(
    path: Source,
    model: Annotated[str | None, typer.Option(help=f"{_MODEL_HELP} Checks that it fits.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show format, ranks, scales, targets, size and digest. Exit 1 if the adapter is refused."""
    from app.cli.adapter.describe import describe, describe_alone

    folder = fetch_adapter(path)
    if model is None:
        _show(describe_alone(folder), None, as_json)
        return
    from app.cli.adapter.base_model import load_spec, read_for

    spec = load_spec(model)
    try:
        adapter = read_for(folder, model, spec)
    except AdapterError as error:
        raise AdapterError(f"{path} does not fit {model}. {error}") from None
    _show(describe(adapter), model, as_json)


@commands.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="An adapter's folder or Hub id.")],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new folder.")],
    model: Annotated[str, typer.Option(help=_MODEL_HELP)],
    scale: Annotated[
        float,
        typer.Option(
            metavar="X",
            help="Multiply every scale. For .npy files that lack it: lora_alpha / r.",
        ),
    ] = 1.0,
    regroup_experts: Annotated[
        bool,
        typer.Option("--regroup-experts", help="Repair experts that an older Unsloth trained."),
    ] = False,
) -> None:
    """Write any readable adapter as a clean PEFT folder."""
    if not 0 < abs(scale) < 1e6:
        raise LoraplexError(f"--scale {scale:g} is not a usable factor. Give lora_alpha / r.")
    from app.cli.adapter.convert import convert as write
    from app.cli.adapter.describe import describe

    written = write(fetch_adapter(source), absolute(target), model, scale, regroup=regroup_experts)
    _show(describe(written), model, False)
    print(f"Wrote {target}")


@commands.command()
def verify(
    url: Url,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The adapter's name on the server.")],
    path: Source,
    model: Annotated[
        str | None, typer.Option(help=f"{_MODEL_HELP} Default: the one that the adapter names.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: four general prompts.")
    ] = None,
    chat: Annotated[
        bool, typer.Option(help="Send prompts as chat, to check the template.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens to compare per prompt.")] = 16,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="Mean log-probability error to allow. Default: 3 times bfloat16's own, or on a "
            "quantised server twice its error with no adapter.",
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="Where transformers runs, such as cuda.")] = "cpu",
    api_key: ApiKey = None,
) -> None:
    """Compare a served adapter with transformers + PEFT. Exit 0 if they match, else 1."""
    if not find_spec("peft"):
        raise LoraplexError("verify needs PEFT, which is the `verify` extra: pip install peft")
    from app.cli.adapter.answers import Answer, ask
    from app.cli.adapter.served_base import find_base_name, find_quantization

    folder = fetch_adapter(path)
    model = model or _named_model(folder)
    prompts = list(dict.fromkeys(prompt or PROMPTS))
    root, headers = server_root(url), auth_headers(api_key)

    def answers_of(served: str) -> dict[str, Answer]:
        asking = ask(root, headers, served, prompts, max_tokens, chat=chat)
        return dict(zip(prompts, asyncio.run(asking), strict=True))

    # The server is asked first, so that a wrong address fails before the model is loaded.
    answers = answers_of(name)
    base_answers = {}
    if parent := asyncio.run(find_base_name(root, headers, name)):
        # The base model may refuse what the adapter answers, as when it has no chat template.
        with suppress(LoraplexError):
            base_answers = answers_of(parent)
    quantization = asyncio.run(find_quantization(root, headers))

    from app.cli.adapter.reference import Reference
    from app.cli.adapter.report import show_report
    from app.cli.adapter.verdict import judge

    reference = Reference(model, folder, device)
    report = judge(
        reference,
        answers,
        base_answers,
        max_tokens,
        chat=chat,
        quantization=quantization,
        tolerance=tolerance,
    )
    show_report(report)
    raise typer.Exit(0 if report.passed else 1)


@commands.command()
def push(
    url: Url,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The adapter's name on the server.")],
    path: Annotated[
        str, typer.Argument(metavar="FOLDER", help="An adapter's folder, a checkpoint or a Hub id.")
    ],
    key: AdminKey = None,
) -> None:
    """Upload an adapter to a server that has --upload-dir. Exit 1 if it is refused."""
    from app.cli.adapter.push import push as upload

    card = upload(server_root(url), auth_headers(key), name, fetch_adapter(path))
    ranks = ", ".join(map(str, card.ranks or ())) or "none"
    print(f"Pushed {card.name}: ranks {ranks}; digest {card.digest}")


def _named_model(folder: Path) -> str:
    files = find_files(folder)
    config = read_json(files.config) if files.format == "peft" else None
    if isinstance(config, dict) and isinstance(name := config.get("base_model_name_or_path"), str):
        return name
    raise LoraplexError("The adapter does not name its base model. Pass --model.")


def _show(found: "Description", model: str | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(found) | {"fits": model}))
        return
    scales = ", ".join(f"{scale:.6g}" for scale in found.scales)
    if found.format == "triton-npy":
        scales += (
            " (B should already hold alpha/r; if an old converter left it out, convert --scale)"
        )
    rows = {
        "format": found.format,
        "ranks": ", ".join(map(str, found.ranks)),
        "scales": scales,
        "targets": f"\n{'':9}".join(found.targets),
        "also": f"\n{'':9}".join(found.extras),
        "bytes": f"{found.bytes:,}",
        "digest": found.digest or "depends on the base model; pass --model",
        "fits": model,
    }
    print("\n".join(f"{label:9}{value}" for label, value in rows.items() if value))
