"""Moves weights out of transformers' model, which then no longer holds them, into fused parts."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from engines.native.models.config import ModelConfig
from engines.native.models.delta_net_hook import read_delta_net
from engines.native.models.layer_parts import LinearAttention, Mlp, Moe, SelfAttention
from engines.native.models.quantized_linear import QuantizedLinear
from engines.native.models.stored_experts import read_experts
from engines.native.weights.delta_net import PROJECTIONS
from engines.native.weights.dense import DenseWeight, LayOut
from engines.native.weights.experts import Experts, TopKExperts
from engines.native.weights.layers import Attention, Linear, Norm, QkvProjection
from engines.native.weights.merged import merge
from engines.native.weights.weight import Weight


@dataclass(frozen=True)
class PartReader:
    loaded: Any
    model: ModelConfig
    device: torch.device
    dtype: torch.dtype
    lay_out: LayOut
    pieces: dict[str, Linear | Norm | Experts] = field(default_factory=dict)
    """All that has been read and that an adapter can change, by its first module."""

    def self_attention(self, name: str, rope: Tensor, attention: Attention) -> SelfAttention:
        q_norm, k_norm = (
            self.norm(norm) if norm in self.model.trace.norms else None
            for norm in (f"{name}.q_norm", f"{name}.k_norm")
        )
        linear = self.linear(*(f"{name}.{part}_proj" for part in "qkv"))
        qkv = QkvProjection(linear, q_norm, k_norm, rope, attention)
        return SelfAttention(qkv, self.linear(f"{name}.o_proj"))

    def linear_attention(self, name: str) -> LinearAttention:
        state_layer = list(self.model.trace.delta_nets).index(name)
        module = self.loaded.get_submodule(name)
        return LinearAttention(
            self.linear(*(f"{name}.{projection}" for projection in PROJECTIONS)),
            read_delta_net(module, state_layer, self.device, self.dtype),
            self.linear(f"{name}.out_proj"),
        )

    def mlp(self, name: str) -> Mlp:
        gate_up = self.linear(f"{name}.gate_proj", f"{name}.up_proj")
        return Mlp(gate_up, self.linear(f"{name}.down_proj"))

    def mlp_or_moe(self, name: str, renormalize: bool) -> Mlp | Moe:
        if f"{name}.experts" not in self.model.spec.experts:
            return self.mlp(name)
        experts = read_experts(self.loaded, self.model, f"{name}.experts", self.device, self.dtype)
        self.pieces[experts.modules[0]] = experts
        shared = None
        if f"{name}.shared_expert_gate" in self.model.spec.modules:
            shared = self.mlp(f"{name}.shared_expert"), self.linear(f"{name}.shared_expert_gate")
        routed = TopKExperts(experts, self.model.trace.top_k, renormalize)
        return Moe(self.linear(f"{name}.gate"), routed, shared)

    def linear(self, *modules: str) -> Linear:
        specs = [self.model.spec.modules[module] for module in modules]
        weight = self._merged(modules)
        bias = self.take("bias", *modules) if specs[0].bias else None
        linear = Linear(weight, bias, modules, tuple(spec.outputs for spec in specs))
        self.pieces[modules[0]] = linear
        return linear

    def norm(self, module: str) -> Norm:
        norm = Norm(self.take("weight", module), None, module, self.model.trace.norms[module])
        self.pieces[module] = norm
        return norm

    def take(self, parameter: str, *modules: str) -> Tensor:
        parts = []
        for module in map(self.loaded.get_submodule, modules):
            parts.append(getattr(module, parameter).data.to(self.device).to(self.dtype))
            delattr(module, parameter)
        return torch.cat(parts)  # This copies even one part, so nothing stays mapped to the file.

    def _merged(self, modules: tuple[str, ...]) -> Weight:
        if not any(isinstance(self.loaded.get_submodule(m), QuantizedLinear) for m in modules):
            return self.lay_out(self.take("weight", *modules))
        parts = [self._matrix(module) for module in modules]
        plain = [part.matrix for part in parts if isinstance(part, DenseWeight)]
        if len(plain) == len(parts):  # They have been expanded.
            return self.lay_out(torch.cat(plain))
        return merge(parts)

    def _matrix(self, name: str) -> Weight:
        module = self.loaded.get_submodule(name)
        if isinstance(module, QuantizedLinear):
            return module.take(self.device, self.dtype)
        return DenseWeight(self.take("weight", name))
