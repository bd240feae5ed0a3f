"""This module chooses the type that the model runs in, and makes TensorRT-LLM use it.

Upstream accepts a `dtype` argument and ignores it. Its loader takes the type from config.json and
casts the weights to that. So a checkpoint of another type is handed over with another config.json.
"""

import json
from pathlib import Path

from engines.protocol import EngineConfig, StartupError
from engines.trtllm.model import Model
from engines.trtllm.options import EngineOptions
from engines.trtllm.releases import Runtime

_KEYS = ("dtype", "torch_dtype")
"""transformers has had both names for the type."""
_LORA_DTYPES = ("float16", "bfloat16")


def choose_dtype(
    config: EngineConfig, model: Model, runtime: Runtime, options: EngineOptions, *, adapters: bool
) -> str:
    if model.build is not None:
        if config.dtype not in ("auto", model.dtype):
            raise StartupError(f"This engine was built in {model.dtype}. Leave --dtype out.")
        return model.dtype
    dtype: str = config.dtype
    # On 1.3, these options override config.json.
    for name in (f"model_kwargs.{key}" for key in _KEYS):
        if dtype == "auto":
            dtype = options.get(name, dtype)
        elif options.get(name, dtype) != dtype:
            options.forbid(name, f"it contradicts --dtype {dtype}")
    if dtype == "auto":
        return "bfloat16" if adapters and model.dtype not in _LORA_DTYPES else model.dtype
    if adapters and dtype not in _LORA_DTYPES:
        raise StartupError(
            f"{runtime.name} cannot apply adapters in {dtype}. Use --dtype bfloat16 or float16, or "
            "--engine native; for the base model alone, add --engine-option lora_config=null."
        )
    return dtype


def checkpoint_in(dtype: str, model: Model, scratch: Path) -> Path:
    """Return the model's folder, or links to its files beside a config.json that names `dtype`."""
    if dtype == model.dtype:
        return model.folder
    config = json.loads((model.folder / "config.json").read_bytes())
    for section in filter(None, (config, config.get("text_config"))):
        section.update(dict.fromkeys(_KEYS, dtype))
    folder = scratch / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    for file in model.folder.absolute().iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    return folder
