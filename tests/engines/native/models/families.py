"""Tiny configs of every family that the tests serve. Adding a family is one line."""

from importlib.util import find_spec

import pytest
from transformers import CONFIG_MAPPING

from tests.support.models import make_model

HAS_EXPERTS = find_spec("transformers.integrations.moe") is not None
WINDOW = {"sliding_window": 20}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
TIED = {"tie_word_embeddings": True}
NO_GROUPS = {"num_key_value_heads": 4}
ROPE_BOUNDARY = 72
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


def rope(kind, **parameters):
    return {"rope_scaling": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


def vision(text, **vision_config):
    return {"text_config": {"pad_token_id": 0} | text, "vision_config": VISION | vision_config}


YARN = rope("yarn", factor=16.0, original_max_position_embeddings=64)
LLAMA3_ROPE = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
LONGROPE = {
    "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [8.0] * 6},
    "original_max_position_embeddings": ROPE_BOUNDARY,
    "partial_rotary_factor": 0.75,
}
ODD = {"head_dim": 24, "num_key_value_heads": 1, "intermediate_size": 100, "vocab_size": 323}
SOFT_CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
GEMMA3 = MIXED | TIED | {"query_pre_attn_scalar": 24}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = WINDOW | TIED | {"global_head_dim": 48, "final_logit_softcapping": 3.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"]}
GEMMA4 |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8}
GEMMA4_SHARED = GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_WIDE = GEMMA4 | {"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True}
GEMMA4_WIDE |= {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
GRANITE |= {"residual_multiplier": 0.5, "logits_scaling": 2.0}
MINISTRAL3 = {"rope_parameters": YARN["rope_scaling"] | {"llama_4_scaling_beta": 0.5}}
LATENT = NO_GROUPS | {"kv_lora_rank": 16, "q_lora_rank": 24, "v_head_dim": 12, "head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 12}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
GLM4_MOE = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 24}
HYBRID = {"num_hidden_layers": 3, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 12, "linear_value_head_dim": 8, "head_dim": 32}
HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 40}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 16}
QWEN_WRAPPER = {"vision_config": QWEN_VISION}

# Each has the decoder that serves it by default, its model_type, and its config.
FAMILIES = {
    "llama": ("fused", "llama", {}),
    "llama, tied and sharded": ("fused", "llama", TIED | {"shard_size": "60KB"}),
    "llama with biases": ("fused", "llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, odd sizes": ("fused", "llama", ODD),
    "linear RoPE": ("fused", "llama", rope("linear", factor=4.0)),
    "dynamic RoPE": ("fused", "llama", rope("dynamic", factor=4.0)),
    "YaRN": ("fused", "qwen2", YARN),
    "Llama 3 RoPE": ("fused", "llama", LLAMA3_ROPE),
    "mistral": ("fused", "mistral", {"sliding_window": None}),
    "mistral with a window": ("fused", "mistral", WINDOW),
    "ministral": ("fused", "ministral", MIXED),
    "qwen2": ("fused", "qwen2", {}),
    "qwen2 with a window": ("fused", "qwen2", MIXED | {"use_sliding_window": True}),
    "qwen3": ("fused", "qwen3", {"head_dim": 32}),
    "gemma3": ("fused", "gemma3_text", GEMMA3 | SOFT_CAPS),
    "gemma3 with vision": ("fused", "gemma3", vision(GEMMA3) | {"mm_tokens_per_image": 4}),
    "mistral small": ("fused", "mistral3", vision({"model_type": "mistral"}, head_dim=8)),
    "mixtral": ("fused", "mixtral", MIXTRAL),
    "qwen3_moe": ("fused", "qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe with a dense layer": ("fused", "qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3_5": ("fused", "qwen3_5_text", HYBRID),
    "qwen3_5 with vision": ("fused", "qwen3_5", QWEN_WRAPPER | {"text_config": HYBRID}),
    "qwen3_5_moe": ("fused", "qwen3_5_moe_text", HYBRID_MOE),
    "qwen3_5_moe with vision": ("fused", "qwen3_5_moe", QWEN_WRAPPER | {"text_config": HYBRID_MOE}),
    "llama with GELU": ("transformers", "llama", {"hidden_act": "gelu"}),
    "apertus": ("transformers", "apertus", LLAMA3_ROPE),
    "arcee": ("transformers", "arcee", {}),
    "cohere": ("transformers", "cohere", TIED | {"use_qk_norm": True, "logit_scale": 0.5}),
    "cohere2": ("transformers", "cohere2", MIXED | {"logit_scale": 0.5}),
    "ernie4_5": ("transformers", "ernie4_5", {}),
    "exaone4": ("transformers", "exaone4", MIXED),
    "gemma": ("transformers", "gemma", TIED),
    "gemma2": ("transformers", "gemma2", MIXED | TIED | SOFT_CAPS | {"query_pre_attn_scalar": 9}),
    "gemma4": ("transformers", "gemma4_text", GEMMA4_SHARED),
    "gemma4, heads of 512": ("transformers", "gemma4_text", GEMMA4_WIDE),
    "gemma4 with vision": ("transformers", "gemma4", vision(GEMMA4, head_dim=8)),
    "gemma4 with experts": ("transformers", "gemma4_text", GEMMA4_MOE),
    "glm4_moe": ("transformers", "glm4_moe", GLM4_MOE),
    "olmoe": ("transformers", "olmoe", EXPERTS | NO_GROUPS | {"intermediate_size": 32}),
    "qwen2_moe": ("transformers", "qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 80}),
    "glm4": ("transformers", "glm4", {}),
    "gpt2": ("transformers", "gpt2", TIED),
    "gpt_bigcode": ("transformers", "gpt_bigcode", TIED | {"num_key_value_heads": 1}),
    "gpt_neox": ("transformers", "gpt_neox", {}),
    "granite": ("transformers", "granite", GRANITE),
    "granite with sinks": ("transformers", "granite_swa", GRANITE | MIXED),
    "minicpm3": ("transformers", "minicpm3", LATENT | {"scale_emb": 2}),
    "ministral3": ("transformers", "ministral3", MINISTRAL3),
    "nemotron": ("transformers", "nemotron", {}),
    "olmo": ("transformers", "olmo", {"clip_qkv": 1.0}),
    "olmo2": ("transformers", "olmo2", {}),
    "olmo3": ("transformers", "olmo3", MIXED | YARN),
    "opt": ("transformers", "opt", {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.1}),
    "phi": ("transformers", "phi", {"qk_layernorm": True}),
    "phi3": ("transformers", "phi3", WINDOW),
    "phi3 with LongRoPE": ("transformers", "phi3", LONGROPE),
    "seed_oss": ("transformers", "seed_oss", {}),
    "smollm3": ("transformers", "smollm3", {"no_rope_layers": [1, 0]}),
    "stablelm": ("transformers", "stablelm", {"qk_layernorm": True}),
    "starcoder2": ("transformers", "starcoder2", WINDOW),
}


def make_family(name, folder):
    _, model_type, config = FAMILIES[name]
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"the installed transformers has no {model_type}")
    if not HAS_EXPERTS and any("experts" in option for option in config):
        pytest.skip("the installed transformers has no interface for experts")
    padding = {} if "text_config" in config else {"pad_token_id": 0}
    return make_model(folder, model_type, **padding | config)
