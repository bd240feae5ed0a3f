"""This module reads the config of a Hugging Face checkpoint or of a prebuilt engine."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from adapters.shape import ModelShape
from engines.checkpoint import decoder_config, read_quantization
from engines.protocol import StartupError
from engines.trtllm.families import FAMILIES, PREBUILT_FAMILIES


class Split(NamedTuple):
    """A model is split over GPUs with these tensor-parallel and pipeline-parallel sizes."""

    tensor: int
    pipeline: int

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline


@dataclass(frozen=True, kw_only=True)
class Model:
    folder: Path
    family: str
    dtype: str
    vocab_size: int
    context: int | None
    stretchable: bool
    """This is true if the model's RoPE is scaled, so that it may run beyond `context`."""
    weight_bytes: int
    shape: ModelShape | None
    """These are the sizes by which upstream lays out adapters. It is None if it applies none."""
    quantization: str | None
    """This is the name that the model's config gives to its quantised format, if it has one."""
    fp8_kv_cache: bool
    """This is true if the model's config asks for an FP8 KV cache, which upstream then uses."""
    has_own_code: bool = False
    """This is true if config.json names Python files of its own, in `auto_map`."""
    build: Mapping[str, Any] | None = None
    """This is the `build_config` of a prebuilt engine."""
    split: Split | None = None
    """A prebuilt engine was built for this split."""


def read_model(folder: Path) -> Model:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        read = _read_prebuilt if "build_config" in config else _read_checkpoint
        return read(folder, config)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(f"Cannot read {folder / 'config.json'}: {error!r}.") from error


def _read_checkpoint(folder: Path, config: dict[str, Any]) -> Model:
    family, shape = config["model_type"], None
    has_own_code = "auto_map" in config or "auto_map" in decoder_config(config)
    config = decoder_config(config)
    if family in FAMILIES:
        from transformers import AutoConfig

        complete = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        shape = ModelShape.from_config(complete.to_dict())
    weights = [*folder.glob("*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    quantization = read_quantization(folder)
    return Model(
        folder=folder,
        family=family,
        dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        vocab_size=config["vocab_size"],
        context=config.get("max_position_embeddings"),
        stretchable="factor" in rope,
        has_own_code=has_own_code,
        weight_bytes=sum(file.stat().st_size for file in weights),
        shape=shape,
        quantization=_format_name(quantization),
        fp8_kv_cache=quantization.get("kv_cache_quant_algo") == "FP8",
    )


def _read_prebuilt(folder: Path, config: dict[str, Any]) -> Model:
    model, build = config["pretrained_config"], config["build_config"]
    family = model.get("qwen_type") or model["architecture"].removesuffix("ForCausalLM").lower()
    sizes = model | {"model_type": family, "head_dim": model.get("head_size")}
    gpus, stages = model["mapping"]["world_size"], model["mapping"].get("pp_size", 1)
    quantization = read_quantization(folder)
    return Model(
        folder=folder,
        family=family,
        dtype=model["dtype"],
        vocab_size=model["vocab_size"],
        context=build["max_seq_len"],
        stretchable=False,
        weight_bytes=sum(file.stat().st_size for file in folder.glob("*.engine")),
        shape=ModelShape.from_config(sizes) if family in PREBUILT_FAMILIES else None,
        quantization=_format_name(quantization),
        fp8_kv_cache=quantization.get("kv_cache_quant_algo") == "FP8",
        build=build,
        split=Split(gpus // stages, stages),
    )


def _format_name(quantization: Mapping[str, Any]) -> str | None:
    name = quantization.get("quant_algo") or quantization.get("quant_method")
    return str(name) if name else None
