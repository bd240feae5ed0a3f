"""Reads an adapter folder as upstream does, with all that it skips, ignores and dies on."""

import copy
import json
import re
from pathlib import Path

from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from tensorrt_llm.arguments import PytorchArguments

MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}
_KEY = re.compile(r"base_model\.model\.(model\.layers\.(\d+)\.\w+\.(\w+))\.lora_(A|B|magnitude).*")


def model_dtype(args):
    """The `dtype` argument never reaches the loader (_torch/model_config.py)."""
    if not isinstance(args, PytorchArguments):
        return args.dtype
    config = json.loads(Path(args.model, "config.json").read_text())
    config |= getattr(args, "model_kwargs", {})
    return config.get("dtype") or config["torch_dtype"]


class Lora:
    def __init__(self, folder, base, args):
        self.path, self.dtype = folder, model_dtype(args)
        targets = args.lora_config.lora_target_modules
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        weights, ranks, self._layers = {}, {}, {}
        for key, tensor in load_file(Path(folder, "adapter_model.safetensors")).items():
            if "embed_tokens" in key or "lm_head" in key:
                continue
            if not (match := _KEY.fullmatch(key)):
                raise KeyError(f"unsupported module {key}")
            module, layer, projection, part = match.groups()
            skipped = base.config.model_type == "mistral" and ".mlp." in module
            if MODULES[projection] in targets and part != "magnitude" and not skipped:
                weights[key] = tensor.float()
                self._layers.setdefault(projection, set()).add(int(layer))
                if part == "A":
                    ranks[module] = tensor.shape[0]
        self.rank = max(ranks.values(), default=0)
        self.model = base
        if weights:
            scaled = LoraConfig(
                target_modules=list(ranks),
                rank_pattern=ranks,
                lora_alpha=config["lora_alpha"],
                use_rslora=config.get("use_rslora", False),
            )
            self.model = get_peft_model(copy.deepcopy(base), scaled).eval()
            set_peft_model_state_dict(self.model, weights)

    def check_runs(self, layers):
        if self.dtype == "float32":  # cpp/tensorrt_llm/thop/loraOp.cpp
            raise ValueError("the LoRA kernel takes only 16-bit types")
        if any(len(present) < layers for present in self._layers.values()):
            raise KeyError("layer without LoRA weights")
        if self._layers.keys() & {"k_proj", "v_proj"} and "q_proj" not in self._layers:
            raise RuntimeError("LoRA output has the wrong size")
