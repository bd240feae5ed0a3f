"""Reads, sizes and applies an adapter as upstream does, with all that it skips and dies on.

Paths are upstream's, under `tensorrt_llm/` or `cpp/tensorrt_llm/`. `lora_manager.py` is
`_torch/peft/lora/manager.py` on 1.3.
"""

import copy
import json
import math
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from tensorrt_llm.arguments import PytorchArguments
from tensorrt_llm.version import OLD

# lora_helper.py
MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
# The blocks to which _torch/models/modeling_<family>.py passes the adapter. It skips the others.
_APPLIED = {
    "llama": ("self_attn", "mlp"),
    "mistral": ("self_attn",),  # TensorRT-LLM#12771
    "qwen2": ("self_attn", "mlp"),
    "qwen3": () if OLD else ("self_attn", "mlp"),  # TensorRT-LLM#12785
    "qwen3_moe": () if OLD else ("self_attn",),  # TensorRT-LLM#12785
    "gemma3_text": ("self_attn", "mlp"),
    "phi3": ("self_attn", "mlp"),
    "starcoder2": ("self_attn",),
    "gpt_oss": ("self_attn",),  # TensorRT-LLM#8253
    "mixtral": () if OLD else ("self_attn",),
}
# Upstream fuses these in every family (_torch/modules/attention.py and gated_mlp.py).
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_KEY = re.compile(r"base_model\.model\.model\.layers\.(\d+)\.(\w+)\.(\w+)\.lora_(A|B|magnitude).*")


def model_dtype(args):
    """The `dtype` argument never reaches the loader (_torch/model_config.py)."""
    if not isinstance(args, PytorchArguments):
        return args.dtype
    config = json.loads(Path(args.model, "config.json").read_text())
    config |= getattr(args, "model_kwargs", {})
    return config.get("dtype") or config["torch_dtype"]


def cache_bytes(args, config, adapters):
    """One GPU's cache for this many adapters, before it is rounded up to whole pages.

    Its rows are as wide as the narrowest module (batch_manager/peftCacheManager.cpp), and it counts
    every layer on every stage of a pipeline (_torch/pyexecutor/_util.py).
    """
    tp, lora, widths = args.tensor_parallel_size, args.lora_config, []
    for name, (outputs, inputs) in _sizes(config).items():
        if MODULES[name] in lora.lora_target_modules:
            by_row = name in ("o_proj", "down_proj")
            widths.append(outputs + inputs // tp if by_row else outputs // tp + inputs)
    modules = adapters * lora.max_lora_rank * config.num_hidden_layers * len(widths)
    return 2 * modules * math.ceil(max(widths) / min(widths)) * min(widths)


def check_slots(args, contexts, decoding):
    """A CUDA graph has `max_loras` slots (_torch/peft/lora/adapter_slot_manager.py)."""
    if not OLD and args.cuda_graph_config is not None and args.lora_config and not contexts:
        ids = {sequence.lora_id for sequence in decoding if sequence.lora}
        assert len(ids) <= (args.lora_config.max_loras or 8), "more adapters than LoRA slots"


class Lora:
    def __init__(self, folder, base, args):
        self.path, self.dtype = folder, model_dtype(args)
        self._args, self._config = args, base.config
        self._pytorch = isinstance(args, PytorchArguments)
        self._factors = self._read(Path(folder))
        self.rank = max((len(a) for a, _ in self._factors.values()), default=0)
        # The copy that is never freed has every module padded to the widest (lora_manager.py).
        sizes = [a.numel() + b.numel() for a, b in self._factors.values()]
        self.leaked_bytes = 2 * len(sizes) * max(sizes, default=0)
        self.model = copy.deepcopy(base)
        for (layer, block, name), (a, b) in self._factors.items():
            if self._is_applied(layer, block, name):
                parent = self.model.model.layers[layer].get_submodule(block)
                self._weight(parent, name).add_(self._as_cached(name, a, b) @ a)

    def check_runs(self, layers):
        if self.dtype == "float32":  # thop/loraOp.cpp
            raise ValueError("the LoRA kernel takes only 16-bit types")
        if OLD and self._pytorch:
            # TensorRT-LLM#12771
            assert self._config.model_type != "qwen2", "layer_idx is required for lora"
            if self._quantises_activations():
                raise ValueError("the LoRA kernel takes no quantised activations")
        # Both faults are in _torch/peft/lora/layer.py.
        names = [name for _, _, name in self._factors]
        if any(names.count(name) < layers for name in names):
            raise KeyError("layer without LoRA weights")
        if {"k_proj", "v_proj"} & {*names} and "q_proj" not in names:
            raise RuntimeError("LoRA output has the wrong size")

    def _read(self, folder):
        """Returns A and the scaled B by layer, block and projection, as lora_manager.py does.

        That ignores `alpha_pattern`, and skips the embedding, the head and what is not a target.
        DoRA's magnitudes are loaded, and thop/loraOp.cpp ignores them.
        """
        config = json.loads((folder / "adapter_config.json").read_text())
        tensors, factors = load_file(folder / "adapter_model.safetensors"), {}
        dtype = getattr(torch, self.dtype)
        for key, a in tensors.items():
            if "embed_tokens" in key or "lm_head" in key:
                continue
            if not (match := _KEY.fullmatch(key)):
                raise KeyError(f"unsupported module {key}")
            layer, block, name, part = match.groups()
            if MODULES[name] in self._args.lora_config.lora_target_modules and part == "A":
                divisor = math.sqrt(len(a)) if config.get("use_rslora") else len(a)
                b = tensors[key.replace("lora_A", "lora_B")] * (config["lora_alpha"] / divisor)
                factors[int(layer), block, name] = a.to(dtype).float(), b.to(dtype).float()
        return factors

    def _is_applied(self, layer, block, name):
        args, config = self._args, self._config
        if self._pytorch and block not in _APPLIED.get(config.model_type, ()):
            return False
        # The KV heads of a GPU are rounded and multiplied back (_torch/model_config.py and
        # runtime/loraModule.cpp), so a GPU gets another head's rows or none. Here it gets none.
        if name in ("k_proj", "v_proj") and config.num_key_value_heads % args.tensor_parallel_size:
            return False
        # A stage caches an equal share of the layers, rounded down (runtime/loraCache.cpp), but
        # the first stages run the layers that are left over (mapping.py).
        layers, stages = config.num_hidden_layers, args.pipeline_parallel_size
        stage = layer // (layers // stages)
        return stage < stages and layer in torch.arange(layers).tensor_split(stages)[stage]

    def _as_cached(self, name, a, b):
        """1.2 looks for o_proj's B after an A of the hidden size (TensorRT-LLM#17153)."""
        if not OLD or name != "o_proj":
            return b
        row = torch.cat([a.flatten(), b.flatten(), torch.zeros(b.numel())])
        return row[len(a) * self._config.hidden_size :][: b.numel()].view_as(b)

    def _weight(self, parent, name):
        for fused, parts in _FUSED.items():
            if name in parts and hasattr(parent, fused):
                rows = [_sizes(self._config)[part][0] for part in parts]
                return getattr(parent, fused).weight.data.split(rows)[parts.index(name)]
        return getattr(parent, name).weight.data

    def _quantises_activations(self):
        """Llama's fused all-reduce does (_torch/models/modeling_llama.py, TensorRT-LLM#9808).

        Only `env_overrides` gets a variable to the workers after the import (executor/worker.py).
        """
        file = Path(self._args.model, "hf_quant_config.json")
        return (
            self._config.model_type == "llama"
            and self._config.hidden_size > 4096
            and self._args.tensor_parallel_size > 1
            and self._args.env_overrides.get("TRTLLM_LLAMA_EAGER_FUSION_DISABLED", "0") == "0"
            and file.exists()
            and json.loads(file.read_text())["quantization"]["quant_algo"] in ("FP8", "NVFP4")
        )


def _sizes(config):
    """The outputs and inputs of each projection (runtime/loraModule.cpp)."""
    hidden, mlp, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    head = getattr(config, "head_dim", None) or hidden // heads
    q, kv = heads * head, config.num_key_value_heads * head
    outputs = (q, kv, kv, hidden, mlp, mlp, hidden)
    inputs = (hidden, hidden, hidden, q, hidden, hidden, mlp)
    return dict(zip(MODULES, zip(outputs, inputs, strict=True), strict=True))
