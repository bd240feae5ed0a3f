"""Finds a checkpoint's quantisation settings, and hands them to the reader of their method."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from engines.native.quantization import (
    at_load,
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
)
from engines.native.quantization.scheme import Scheme, UnsupportedSchemeError
from engines.protocol import EngineConfig, StartupError

_METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "awq": awq.read_scheme,
    "bitsandbytes": bitsandbytes.read_scheme,
    "compressed-tensors": compressed_tensors.read_scheme,
    "fp8": fp8.read_scheme,
    "gptq": gptq.read_scheme,
    "modelopt": modelopt.read_scheme,
}
_KEYS = ("quantization_config", "compression_config")


def without_quantization(raw: dict[str, Any]) -> dict[str, Any]:
    """Return config.json without the settings that would make transformers quantise too."""
    plain = {key: value for key, value in raw.items() if key not in _KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def choose_scheme(raw: dict[str, Any], config: EngineConfig) -> Scheme | None:
    """Return how the weights are to be read, given the contents of config.json and the flags."""
    scheme = _stored_scheme(raw, Path(config.model))
    other_kv_cache = scheme.other_kv_cache if scheme else None
    if other_kv_cache and config.kv_cache_dtype == "fp8":
        raise StartupError(
            f"The checkpoint's KV cache scales are for {other_kv_cache}, but --kv-cache-dtype fp8 "
            "takes one FP8 scale for a layer's keys and one for its values. Leave the flag out."
        )
    if scheme is None or not scheme.formats:
        return at_load.SCHEMES[config.quantization] if config.quantization else None
    if config.quantization not in (None, scheme.flag):
        raise StartupError(
            f"--quantization {config.quantization} is for a 16-bit checkpoint, but this one is "
            f"quantised already ({scheme.name}). Leave the flag out, or serve the original model."
        )
    return scheme


def _stored_scheme(raw: dict[str, Any], folder: Path) -> Scheme | None:
    sections = (raw, raw.get("text_config") or {})
    found = [(key, section[key]) for section in sections for key in _KEYS if section.get(key)]
    beside = folder / "hf_quant_config.json"
    try:
        if found:
            source = f"{found[0][0]} in config.json"
            settings = msgspec.convert(found[0][1], dict[str, Any])
            method = _method(settings)
        elif beside.exists():
            source, method = beside.name, "modelopt"
            settings = msgspec.convert(json.loads(beside.read_bytes()), dict[str, Any])
        else:
            return None
        if method not in _METHODS:
            raise UnsupportedSchemeError(f"{method} ({source})")
        return _METHODS[method](settings)
    except (OSError, UnicodeDecodeError, json.JSONDecodeError, msgspec.ValidationError) as error:
        raise StartupError(f"Cannot read {source}: {error}. Check the checkpoint.") from error


def _method(settings: dict[str, Any]) -> str:
    """Older releases of ModelOpt and of bitsandbytes' config do not name themselves."""
    method = str(settings.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and "quant_algo" in settings):
        return "modelopt"
    if not method and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        return "bitsandbytes"
    return method or "a method with no quant_method"
