"""This module finds the server's own defaults for the fields that a request leaves unset.

They come from `--generation-config`, `--override-generation-config` and
`--return-tokens-as-token-ids`. Without those flags there are none, and OpenAI's apply.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from adapters.errors import AdapterError, LoraplexError
from adapters.sources.files import read_json
from app.settings import Settings

FILE = "generation_config.json"

log = logging.getLogger("loraplex")


class _GenerationConfig(BaseModel, allow_inf_nan=False):
    """These are the keys that vLLM takes from the file. Their defaults are OpenAI's."""

    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    max_new_tokens: int | None = Field(None, ge=1)


@dataclass(frozen=True)
class RequestDefaults:
    """Each mapping holds only the values that differ from OpenAI's defaults."""

    values: Mapping[str, Any] = field(default_factory=dict)
    """The keys are the names of request fields, and `max_new_tokens` for the length."""
    unused: Mapping[str, Any] = field(default_factory=dict)
    """The model's own file asks for these, but no flag has chosen that file."""

    @property
    def max_tokens(self) -> int | None:
        """Return the limit for a reply whose request sets none."""
        return self.values.get("max_new_tokens")


def read_request_defaults(settings: Settings, model_folder: Path) -> RequestDefaults:
    """Read and check the defaults, or raise an error that names the flag. This call blocks."""
    source, overrides = settings.generation_config, settings.override_generation_config
    chosen: dict[str, Any] = {}
    unused: dict[str, Any] = {}
    if source == "vllm":
        # The server does not depend on this file, so a fault in it must not stop the start.
        with suppress(LoraplexError):
            unused = _differing(_read(model_folder, FILE), FILE)
    elif source != "auto" or (model_folder / FILE).exists():
        folder = model_folder if source == "auto" else Path(source).expanduser()
        flag = f"--generation-config {source}"
        chosen = _differing(_without(_read(folder, flag), overrides), flag)

    values = chosen | _differing(overrides, "--override-generation-config")
    if unknown := overrides.keys() - _GenerationConfig.model_fields.keys():
        log.warning(
            "--override-generation-config: %s has no effect. The keys that count are %s.",
            ", ".join(sorted(unknown)),
            ", ".join(_GenerationConfig.model_fields),
        )
    if settings.return_tokens_as_token_ids:
        values["return_tokens_as_token_ids"] = True
    return RequestDefaults(values, _without(unused, overrides))


def _read(folder: Path, flag: str) -> dict[str, Any]:
    if not (folder / FILE).is_file():
        raise LoraplexError(f"{flag}: give auto, vllm, or a folder that holds {FILE}.")
    try:
        config = read_json(folder / FILE)
    except AdapterError as error:
        raise LoraplexError(f"{flag}: {error}") from None
    if not isinstance(config, dict):
        raise LoraplexError(f"{flag}: {FILE} must hold a JSON object. Correct it.")
    return config


def _differing(config: Mapping[str, Any], flag: str) -> dict[str, Any]:
    """Check a generation config, and return those of its values that are not OpenAI's."""
    given = {key: value for key, value in config.items() if value is not None}
    try:
        return _GenerationConfig.model_validate(given).model_dump(exclude_defaults=True)
    except ValidationError as error:
        fault = error.errors()[0]
        raise LoraplexError(
            f"{flag}: {fault['loc'][0]} is {fault['input']!r}. {fault['msg']}. Give another value "
            "in --override-generation-config."
        ) from None


def _without(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in overrides}
