"""Reads config.json through transformers, and refuses what is no plain causal language model."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from engines.native.models.errors import UnsupportedModelError, summarize
from engines.native.quantization.methods import without_quantization
from engines.overrides import apply_overrides
from engines.protocol import StartupError

_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")
_DEFAULT_POSITIONS = 2048
"""A model whose config states no limit gets this many positions, as in vLLM."""


def read_hf_config(folder: Path, overrides: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config of the unquantised model as transformers has it, and the file's JSON."""
    path = folder / "config.json"
    try:
        raw = apply_overrides(json.loads(path.read_bytes()), overrides)
        _refuse_other_code(raw)
        # transformers corrects some published configs, but only when it reads them from a file.
        with TemporaryDirectory() as scratch:
            Path(scratch, path.name).write_text(json.dumps(without_quantization(raw)))
            config = AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many kinds of error.
        overridden = " with --hf-overrides" if overrides else ""
        raise StartupError(f"Cannot read {path}{overridden}: {summarize(error)}") from error
    if config.is_encoder_decoder or not auto_class(config):
        raise UnsupportedModelError(config.model_type, "it is not a decoder-only language model")
    # This shows only after thousands of tokens, so the proof at start-up would not see it.
    if getattr(config.get_text_config(decoder=True), "attn_temperature_tuning", False):
        reason = "attn_temperature_tuning goes by a row's place in the batch, not its position"
        raise UnsupportedModelError(config.model_type, reason)
    return config, raw


def auto_class(config: Any) -> Any:
    """Return the class that loads this model to generate text, or None if there is none."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return None


def rope_parameters(text_config: Any) -> list[dict[str, Any]]:
    """Return the settings of each kind of RoPE in the model, each with its `rope_type`."""
    # transformers 4 calls them rope_scaling, and keeps some of them beside it.
    rope = getattr(text_config, "rope_parameters", None) or getattr(text_config, "rope_scaling", {})
    rope = rope or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    beside = {
        name: value
        for name in ("partial_rotary_factor", "original_max_position_embeddings")
        if (value := getattr(text_config, name, None))
    }
    return [
        {"rope_type": one.get("type", "default")} | beside | one for one in by_layer_type or [rope]
    ]


def max_positions(text_config: Any) -> int:
    positions: int = getattr(text_config, "max_position_embeddings", None) or _DEFAULT_POSITIONS
    extended = [positions]
    for rope in rope_parameters(text_config):
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            original = rope.get("original_max_position_embeddings") or positions
            extended.append(int(original * rope["factor"]))
    return max(extended)


def _refuse_other_code(raw: dict[str, Any]) -> None:
    """Refuse a checkpoint that was saved from a class other than the one that would load it."""
    model_type = raw.get("model_type")
    brings_code = "AutoModelForCausalLM" in (raw.get("auto_map") or {})
    own_code = "it needs code that ships with the checkpoint, and only transformers' own is run"
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(
            model_type,
            own_code
            if brings_code
            else f"transformers {transformers.__version__} does not know it",
            "If a newer transformers has this family, upgrade it. Else try --engine trtllm.",
        )
    for architecture in raw.get("architectures") or ():
        if _OTHER_TASK.search(architecture):
            raise UnsupportedModelError(
                model_type,
                f"{architecture} does not generate text",
                "Serve the causal language model that it was trained from.",
            )
        if brings_code and not hasattr(transformers, architecture):
            raise UnsupportedModelError(model_type, own_code, "Try --engine trtllm.")
