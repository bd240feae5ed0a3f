"""This module lists the model families on which TensorRT-LLM applies LoRA, and their modules.

Upstream describes every family's adapters with a Llama's seven projections. A family belongs here
only if its file under upstream's `_torch/models` passes the adapter on to them.
"""

from pathlib import Path

from adapters.shape import EMBEDDING, HEAD
from adapters.spec import ModelSpec, ModuleSpec

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
O_PROJ = "self_attn.o_proj"
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
_ATTENTION = (*QKV, O_PROJ)
_ALL = (*_ATTENTION, *GATE_UP, "mlp.down_proj")

FAMILIES = {
    "llama": _ALL,
    "mistral": _ALL,  # Most builds skip its MLP, which the start-up check finds.
    "qwen2": _ALL,
    "qwen3": _ALL,
    "gemma3_text": _ALL,
    "phi3": _ALL,
    "starcoder2": _ATTENTION,
    "gpt_oss": _ATTENTION,
    "mixtral": _ATTENTION,
    "qwen3_moe": _ATTENTION,
}
"""These are the projections that may be adapted, by `model_type`."""
PREBUILT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""A prebuilt engine has no transformers config, so it must be a family that `ModelShape` knows."""

FUSED = {"self_attn.qkv_proj": QKV, "mlp.gate_up_proj": GATE_UP}
"""Phi-3 has these modules, whose outputs are those of several projections, in this order."""


def read_spec(folder: Path) -> ModelSpec:
    """Describe a checkpoint's modules as transformers builds them, without its weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    modules = {}
    for name, module in model.named_modules():
        biased = getattr(module, "bias", None) is not None
        if isinstance(module, torch.nn.Linear):
            modules[name] = ModuleSpec("linear", module.out_features, module.in_features, biased)
        elif isinstance(module, torch.nn.Embedding):
            tokens, width = module.weight.shape
            modules[name] = ModuleSpec("embedding", width, tokens, transposed=True)
        elif name.endswith("norm"):
            modules[name] = ModuleSpec("norm", len(module.weight), len(module.weight), biased)
    fixed = (name for name, _ in model.named_parameters() if name.rpartition(".")[0] not in modules)
    return ModelSpec(
        config.model_type,
        config.num_hidden_layers,
        modules,
        EMBEDDING,
        HEAD,
        tied=config.tie_word_embeddings,
        fixed=frozenset(fixed),
    )
