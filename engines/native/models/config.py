"""All that the engine can know about a model before it has the weights."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from adapters.spec import ModelSpec
from adapters.tokens import used_rows
from engines.native.models.errors import UnsupportedModelError, summarize
from engines.native.models.hf_config import (
    auto_class,
    max_positions,
    read_hf_config,
    rope_parameters,
)
from engines.native.models.trace import Trace, trace
from engines.native.quantization.methods import choose_scheme
from engines.native.quantization.scheme import Scheme
from engines.protocol import EngineConfig


@dataclass(frozen=True)
class ModelConfig:
    hf: Any
    """The config as transformers has it."""
    hf_class: Any
    """The transformers class that loads the model."""
    trace: Trace
    dtype: str | None
    """The dtype that the config declares."""
    max_positions: int
    scheme: Scheme | None = None
    """How the weights are quantised, in the checkpoint or by --quantization."""

    @property
    def spec(self) -> ModelSpec:
        return self.trace.spec

    @property
    def text(self) -> Any:
        """The config of the text model. In a vision checkpoint, that is a part of `hf`."""
        return self.hf.get_text_config(decoder=True)

    @property
    def rope_boundary(self) -> int | None:
        """With LongRoPE, a sequence of more tokens than this rotates all of them differently."""
        for rope in rope_parameters(self.text):
            if rope["rope_type"] == "longrope":
                return int(rope.get("original_max_position_embeddings", self.max_positions))
        return None

    def untied(self) -> "ModelConfig":
        """Return the same model with a head of its own."""
        return self._with_spec(replace(self.spec, tied=False))

    def with_tokenizer(self, unknown_token_ids: tuple[int, ...]) -> "ModelConfig":
        """Return the same model, with a spec that says where its spare rows begin."""
        used = used_rows(self.spec.vocab, unknown_token_ids)
        return self._with_spec(replace(self.spec, used_rows=used))

    def _with_spec(self, spec: ModelSpec) -> "ModelConfig":
        return replace(self, trace=replace(self.trace, spec=spec))


def read_config(config: EngineConfig) -> ModelConfig:
    """Read config.json, and raise `StartupError` if the model cannot be served."""
    hf, raw = read_hf_config(Path(config.model), config.hf_overrides)
    model = _describe(hf, choose_scheme(raw, config))
    if model.spec.experts and model.scheme and any(one.bits != 8 for one in model.scheme.formats):
        reason = f"experts are served in 16 bits or FP8, and not as {model.scheme.name}"
        raise UnsupportedModelError(hf.model_type, reason, "Serve it unquantised, or in FP8.")
    return model.with_tokenizer(config.unknown_token_ids)


def read_spec(folder: str) -> ModelSpec:
    """Describe the modules of the model in `folder`, which needs only its config.json.

    They are the same however the weights are quantised, so no scheme is refused.
    """
    hf, _ = read_hf_config(Path(folder), {})
    return _describe(hf, None).spec


def _describe(hf: Any, scheme: Scheme | None) -> ModelConfig:
    text = hf.get_text_config(decoder=True)
    dtype = hf.dtype or text.dtype
    try:
        with torch.device("meta"):
            skeleton = auto_class(hf).from_config(
                copy.deepcopy(hf), attn_implementation="eager", trust_remote_code=False
            )
    except Exception as error:  # A family's code can raise anything.
        reason = f"transformers cannot build it ({summarize(error)})"
        raise UnsupportedModelError(hf.model_type, reason, "Check its config.json.") from error
    positions = max_positions(text)
    return ModelConfig(
        hf=copy.deepcopy(skeleton.config),
        hf_class=type(skeleton),
        trace=trace(skeleton, positions),
        dtype=dtype and str(dtype).removeprefix("torch."),
        max_positions=positions,
        scheme=scheme,
    )
