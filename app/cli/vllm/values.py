"""These functions turn the values of vLLM's flags into ours. A `ValueError` refuses a value."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from app.cli.vllm.rules import Changes, Value
from app.settings import parse_count


def to(field: str) -> Callable[[Value], Changes]:
    """Return a conversion that gives the same value to one of our settings."""
    return lambda value: {field: value}


def respelled(field: str, spellings: Mapping[str, str]) -> Callable[[str], Changes]:
    """Return a conversion that replaces vLLM's spellings. `Settings` checks all other values."""
    return lambda value: {field: spellings.get(value, value)}


def log_level(value: str) -> Changes:
    nearest = {"trace": "debug", "warn": "warning", "critical": "error", "fatal": "error"}
    return {"log_level": nearest.get(value.lower(), value.lower())}


def kv_cache_bytes(value: str) -> Changes:
    return {"kv_cache_memory": str(parse_count(value))}


def max_lora_rank(value: str) -> Changes:
    if not value.isdecimal():
        raise ValueError("Give a whole number, such as 64.")
    return {"engine_option": [f"lora_config.max_lora_rank={value}"]}


def logprobs_mode(value: str) -> Changes:
    if value in ("raw_logits", "processed_logits"):
        nearest = value.replace("logits", "logprobs")
        raise ValueError(
            f"loraplex returns no logits. If log-probabilities will do, use {nearest}."
        )
    return {"logprobs_mode": value}


def hf_token(value: Value) -> Changes:
    # Without a value the flag asks for the token of `hf auth login`, which is the default.
    return {"HF_TOKEN": value} if isinstance(value, str) else {}


class _LoraModule(BaseModel, extra="forbid"):
    name: str = Field(pattern="^[^=]+$")
    path: str = Field(min_length=1)
    # There is one base model, and an adapter's files tell their own layout.
    base_model_name: str | None = None
    is_3d_lora_weight: bool | None = None


def lora_modules(modules: list[str]) -> Changes:
    pairs = [_adapter_pair(module) for module in modules if module not in ("", "None")]
    return {"adapter": pairs} if pairs else {}


def _adapter_pair(module: str) -> str:
    if not module.lstrip().startswith(("{", "[")) and all(module.partition("=")):
        return module
    try:
        parsed = _LoraModule.model_validate_json(module)
    except ValidationError:
        raise ValueError(
            f'Give each adapter as NAME=PATH or {{"name": "NAME", "path": "PATH"}}, not as '
            f"{module!r}. A name cannot hold '=', and MODEL must come before this flag."
        ) from None
    return f"{parsed.name}={parsed.path}"


_AT_LOAD = {"fp8": "fp8", "nf4": "nf4", "bitsandbytes": "nf4"}
_STORED_FORMATS = (
    *("awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq"),
    *("compressed-tensors", "modelopt"),
)


def quantization(value: str) -> Changes:
    if value in _AT_LOAD:
        return {"quantization": _AT_LOAD[value]}
    # vLLM takes these only for a checkpoint in that format, which loraplex finds by itself.
    if value in _STORED_FORMATS:
        return {}
    raise ValueError(
        "loraplex quantises to fp8 or nf4 while it loads. For a quantised checkpoint, leave the "
        "flag out."
    )


_SAME_WEIGHTS = ("auto", "hf", "pt", "safetensors", "fastsafetensors", "runai_streamer")


def load_format(value: str) -> Changes:
    if value == "bitsandbytes":
        return {"quantization": "nf4"}
    if value in _SAME_WEIGHTS:
        return {}
    raise ValueError(
        "loraplex reads Hugging Face's safetensors or pytorch_model.bin. If the model has those, "
        "leave the flag out."
    )


def structured_outputs_config(value: str) -> Changes:
    config = json_object(value)
    config.pop("backend", None)
    parser = config.pop("reasoning_parser", None)
    if others := [key for key, setting in config.items() if setting]:
        raise ValueError(
            f"loraplex has no setting {others[0]!r} for all requests. Remove that key."
        )
    return {"reasoning_parser": parser} if parser else {}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("Give a JSON object, in single quotes for a shell.")
    return value
