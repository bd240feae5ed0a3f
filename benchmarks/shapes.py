"""The shapes of the benchmarks' random models: their configs, and the tensors of their layers."""

import json
import zlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_NORMS = "input_layernorm", "post_attention_layernorm"
_HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"

Sizes = dict[str, tuple[int, int]]
"""This gives the (outputs, inputs) of each projection by name."""


class Normal:
    """This draws bf16 normal tensors, which depend only on its name and the device type."""

    def __init__(self, name: str) -> None:
        self.generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))

    def __call__(self, *shape: int, std: float = 0.02) -> Tensor:
        empty = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
        return empty.normal_(std=std, generator=self.generator).cpu()


@dataclass(frozen=True)
class Shape:
    """A dense model of Qwen2's family. The fields are named as in config.json."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    body: ClassVar[str] = "model"
    norm_weight: ClassVar[int] = 1
    """A norm with this weight leaves the size of its result at 1."""

    @classmethod
    def of(cls, model: Path) -> "Shape":
        config = json.loads((model / "config.json").read_bytes())
        return cls(*(config[field.name] for field in fields(cls)))

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            **asdict(self),
            "hidden_act": "silu",
            "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
            "bos_token_id": 1,
            "eos_token_id": 2,
        }

    def projections(self, layer: int) -> Sizes:
        """Return those modules of a layer that the adapters cover."""
        attention = self._attention(self.hidden_size // self.num_attention_heads)
        return attention | self._mlp("mlp", self.intermediate_size)

    def other_tensors(self, layer: int, normal: Normal) -> dict[str, Tensor]:
        sizes = self.projections(layer)
        biased = (f"self_attn.{part}_proj" for part in "qkv")
        biases = {f"{name}.bias": normal(sizes[name][0]) for name in biased}
        return biases | self._norms(_NORMS, self.hidden_size, normal)

    def _attention(self, head_dim: int, queries_each: int = 1) -> Sizes:
        hidden, width = self.hidden_size, self.num_attention_heads * head_dim
        return {
            "self_attn.q_proj": (queries_each * width, hidden),
            "self_attn.k_proj": (self.num_key_value_heads * head_dim, hidden),
            "self_attn.v_proj": (self.num_key_value_heads * head_dim, hidden),
            "self_attn.o_proj": (hidden, width),
        }

    def _mlp(self, name: str, width: int) -> Sizes:
        return {
            f"{name}.gate_proj": (width, self.hidden_size),
            f"{name}.up_proj": (width, self.hidden_size),
            f"{name}.down_proj": (self.hidden_size, width),
        }

    def _norms(self, names: tuple[str, ...], width: int, normal: Normal) -> dict[str, Tensor]:
        return {f"{name}.weight": self.norm_weight + normal(width) for name in names}


@dataclass(frozen=True)
class MoeShape(Shape):
    """A model of Qwen3-MoE's family. Its random routers spread the tokens over all experts."""

    head_dim: int
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int

    def config(self) -> dict[str, Any]:
        family = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
        return super().config() | family | {"norm_topk_prob": True}

    def projections(self, layer: int) -> Sizes:
        sizes = self._attention(self.head_dim)
        for expert in range(self.num_experts):
            sizes |= self._mlp(f"mlp.experts.{expert}", self.moe_intermediate_size)
        return sizes

    def other_tensors(self, layer: int, normal: Normal) -> dict[str, Tensor]:
        tensors = {"mlp.gate.weight": normal(self.num_experts, self.hidden_size)}
        tensors |= self._norms(_HEAD_NORMS, self.head_dim, normal)
        return tensors | self._norms(_NORMS, self.hidden_size, normal)


@dataclass(frozen=True)
class HybridShape(Shape):
    """A dense Qwen3.5. It has the published models' vision wrapper, but no weights for a tower."""

    head_dim: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int = 4
    full_attention_interval: int = 4

    body = "model.language_model"
    norm_weight = 0

    def config(self) -> dict[str, Any]:
        text = super().config() | {"model_type": "qwen3_5_text", "mamba_ssm_dtype": "float32"}
        del text["architectures"]
        pairs = self.head_dim // 8
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": text.pop("rope_theta"),
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [len(range(axis, pairs, 3)) for axis in range(3)],
        }
        return {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "text_config": text,
            "vision_config": {"depth": 1, "out_hidden_size": self.hidden_size},
            "tie_word_embeddings": False,
        }

    def projections(self, layer: int) -> Sizes:
        hidden, heads = self.hidden_size, self.linear_num_value_heads
        mlp = self._mlp("mlp", self.intermediate_size)
        if self._attends(layer):  # Each query head has a gate beside it.
            return self._attention(self.head_dim, queries_each=2) | mlp
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = heads * self.linear_value_head_dim
        return mlp | {
            "linear_attn.in_proj_qkv": (2 * keys + values, hidden),
            "linear_attn.in_proj_z": (values, hidden),
            "linear_attn.in_proj_b": (heads, hidden),
            "linear_attn.in_proj_a": (heads, hidden),
            "linear_attn.out_proj": (hidden, values),
        }

    def other_tensors(self, layer: int, normal: Normal) -> dict[str, Tensor]:
        norms = self._norms(_NORMS, self.hidden_size, normal)
        if self._attends(layer):
            return norms | self._norms(_HEAD_NORMS, self.head_dim, normal)
        channels, _ = self.projections(layer)["linear_attn.in_proj_qkv"]
        return norms | {
            "linear_attn.conv1d.weight": normal(channels, 1, self.linear_conv_kernel_dim, std=0.5),
            "linear_attn.A_log": normal(self.linear_num_value_heads, std=1.0) - 2,
            "linear_attn.dt_bias": normal(self.linear_num_value_heads),
            "linear_attn.norm.weight": 1 + normal(self.linear_value_head_dim),
        }

    def _attends(self, layer: int) -> bool:
        return (layer + 1) % self.full_attention_interval == 0


SHAPES = {
    "7b": Shape(3584, 18944, 28, 28, 4, 152_064),  # Qwen2.5-7B
    "7b-small": Shape(128, 256, 2, 2, 1, 49_664),
    "hybrid": HybridShape(4096, 12288, 32, 16, 4, 248_320, 256, 16, 32, 128, 128),  # Qwen3.5-9B
    "hybrid-small": HybridShape(128, 256, 4, 2, 1, 49_664, 64, 1, 2, 32, 32),
    "moe": MoeShape(2048, 6144, 16, 32, 4, 151_936, 128, 128, 8, 768),  # A third of Qwen3-30B-A3B
    "moe-narrow": MoeShape(128, 256, 24, 2, 1, 49_664, 64, 128, 8, 32),  # 18,624 adapter tensors
    "moe-small": MoeShape(128, 256, 2, 2, 1, 49_664, 64, 8, 2, 32),
}
