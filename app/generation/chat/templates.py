"""This module chooses a request's chat template: the adapter's, else the model's."""

import errno
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.identity import AdapterRef
from adapters.sources.faults import is_file
from adapters.sources.files import read_text
from app.errors import ApiError
from app.generation.tokenizer import Tokenizer

TEMPLATE_CHARS = 256 * 2**10
"""This limits an adapter's templates and special tokens together, which are kept in memory."""
FILE_BYTES = 16 * 2**20
"""This limits each file that they are read from."""


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    special_tokens: Mapping[str, str]
    """This holds `bos_token` and `eos_token`, if the adapter was trained with its own."""
    end_token: int | None = None
    """This is the id of that `eos_token`, or None if it is already an end token of the model."""

    def mentions(self, word: str) -> bool:
        return re.search(rf"\b{word}\b", self.text) is not None


def choose_template(
    tokenizer: Tokenizer, adapter: AdapterRef | None, *, tools: bool
) -> ChatTemplate:
    """Return the template for a request. This blocks, since it may read the adapter's folder."""
    own, special_tokens = _read(adapter) if adapter else ({}, {})
    end = tokenizer.added_tokens.get(special_tokens.get("eos_token", ""))
    for templates in own, model_templates(tokenizer):
        if text := (tools and templates.get("tool_use")) or templates.get("default"):
            return ChatTemplate(
                text, special_tokens, None if end in tokenizer.eos_token_ids else end
            )
    raise ApiError(
        "This model has no chat template. Use /v1/completions, start the server with "
        "--chat-template, or put a chat_template.jinja in the folder of the model or the adapter.",
        param="messages",
    )


def model_templates(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the base model's templates by name."""
    return _by_name(tokenizer.chat_templates)


@lru_cache(maxsize=1024)
def _read(adapter: AdapterRef) -> tuple[dict[str, str], dict[str, str]]:
    """Return the adapter's templates by name, and its special tokens, cached by its version."""
    folder = Path(adapter.path)
    templates: dict[str, str] = {}
    special_tokens: dict[str, str] = {}
    jinja = {"default": "chat_template", "tool_use": "additional_chat_templates/tool_use"}
    file = folder
    try:
        # Later files win, as they do in transformers.
        for file in (folder / "tokenizer_config.json", folder / "chat_template.json"):
            config = {}
            if is_file(file):
                _check_size(adapter, file)
                config = json.loads(read_text(file, errors="surrogatepass"))
            templates |= _by_name(config.get("chat_template"))
            for name in ("bos_token", "eos_token"):
                if token := config.get(name):
                    special_tokens[name] = str(
                        token if isinstance(token, str) else token["content"]
                    )
        for name, stem in jinja.items():
            if is_file(file := folder / f"{stem}.jinja"):
                _check_size(adapter, file)
                templates[name] = read_text(file)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise AdapterUnavailableError(
                f"The server has no file descriptor left to read the adapter {adapter.name!r}. "
                "Try again."
            ) from error
        raise AdapterError(
            f"Cannot read {file.name} of the adapter {adapter.name!r} ({type(error).__name__}). "
            "Save the tokenizer again, or remove the file to use the model's chat template."
        ) from error
    templates = {name: text for name, text in templates.items() if name in jinja}
    if sum(map(len, [*templates.values(), *special_tokens.values()])) > TEMPLATE_CHARS:
        raise AdapterError(
            f"The chat templates of the adapter {adapter.name!r} are over the limit of "
            f"{TEMPLATE_CHARS} characters. Shorten them."
        )
    return templates, special_tokens


def _check_size(adapter: AdapterRef, file: Path) -> None:
    if file.stat().st_size > FILE_BYTES:
        raise AdapterError(
            f"{file.name} of the adapter {adapter.name!r} is over the limit of "
            f"{FILE_BYTES >> 20} MiB. Shorten it, or remove it to use the model's chat template."
        )


def _by_name(templates: Any) -> dict[str, str]:
    """Return templates by name. A config holds one, a list of named ones, or a mapping."""
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    return {name: str(text) for name, text in (templates or {}).items()}
