"""The families that have a fused decoder, and the choice between that and transformers' code."""

from engines.native.models.config import ModelConfig
from engines.native.models.errors import UnsupportedModelError
from engines.native.models.fused import AnyFusedDecoder
from engines.native.models.gemma3 import Gemma3
from engines.native.models.llama import Llama
from engines.native.models.mixtral import Mixtral
from engines.native.models.qwen3_5 import Qwen35
from engines.protocol import EngineConfig

Family = type[AnyFusedDecoder]
FUSED: tuple[Family, ...] = (Llama, Gemma3, Mixtral, Qwen35)


def choose_decoder(config: EngineConfig, model: ModelConfig) -> Family | None:
    """Return the fused decoder that is to serve the model, or None for the transformers decoder."""
    model_types = {model.hf.model_type, model.text.model_type}
    reason = "its family has no fused decoder"
    for family in FUSED:
        if config.model_impl != "transformers" and model_types <= set(family.model_types):
            if not (option := family.lacks(model)):
                return family
            reason = f"the fused decoder does not support {option}"
    if config.model_impl == "fused":
        raise UnsupportedModelError(model.hf.model_type, reason, "Use --model-impl auto.")
    if config.deterministic:
        raise UnsupportedModelError(
            model.hf.model_type,
            "the transformers decoder cannot promise bit-equal answers in every batch",
            "Leave out --deterministic.",
        )
    if model.trace.delta_nets and config.kv_cache_dtype == "fp8":
        raise UnsupportedModelError(
            model.hf.model_type,
            "beside recurrent layers, the transformers decoder keeps its KV in --dtype",
            "Leave out --kv-cache-dtype fp8.",
        )
    return None
