"""The fused decoder: merged q/k/v and gate/up matrices, with the work between GEMMs fused.

A family subclasses `FusedDecoder` with its block, and is listed in `families.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from engines.native.backends.interface import BatchT, Ops
from engines.native.execution.batch import Inputs
from engines.native.models.config import ModelConfig
from engines.native.models.decoder import Head
from engines.native.models.hf_config import rope_parameters
from engines.native.models.loader import map_on
from engines.native.models.quantized_linear import QuantizedLinear
from engines.native.weights.dense import DenseWeight, LayOut
from engines.native.weights.layers import Linear, Norm, QkvProjection, Weights
from engines.native.weights.merged import merge
from engines.native.weights.weight import Weight

# `dynamic` equals `default` up to max_position_embeddings, which is as far as the engine goes.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


@dataclass(frozen=True, eq=False)
class Layer:
    qkv: QkvProjection
    out: Linear
    gate_up: Linear
    down: Linear
    norms: dict[str, Norm]
    """They have the names that transformers gives them in a layer, such as `input_layernorm`."""


class FusedDecoder(ABC):
    model_types: ClassVar[tuple[str, ...]]
    """For a vision checkpoint, both its own type and its text model's must be listed."""
    activations: ClassVar[tuple[str, ...]]
    activation_option: ClassVar[str] = "hidden_act"

    def __init__(
        self,
        loaded: Any,
        model: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        lay_out: LayOut,
        max_length: int,
    ) -> None:
        """Take the weights out of `loaded`, which is transformers' model on the CPU."""
        self.model = model
        spec, body = model.spec, model.trace.body
        source = _Source(loaded, model, device, dtype, lay_out)
        ropes = self._rope_tables(loaded.get_submodule(body), max_length, device)

        def load_layer(index: int) -> Layer:
            prefix = f"{body}.layers.{index}."
            norms = {
                name.removeprefix(prefix): source.norm(name)
                for name in model.trace.norms
                if name.startswith(prefix)
            }
            qkv = QkvProjection(
                source.linear(*(f"{prefix}self_attn.{part}_proj" for part in "qkv")),
                norms.get("self_attn.q_norm"),
                norms.get("self_attn.k_norm"),
                ropes[index],
                model.trace.attentions[index],
            )
            out = source.linear(f"{prefix}self_attn.o_proj")
            gate_up = source.linear(f"{prefix}mlp.gate_proj", f"{prefix}mlp.up_proj")
            return Layer(qkv, out, gate_up, source.linear(f"{prefix}mlp.down_proj"), norms)

        embedding = source.take("weight", spec.embedding)
        if spec.tied:
            del loaded.get_submodule(spec.head).weight
            head = Linear(lay_out(embedding), None, (spec.head,), (spec.vocab,))
        else:
            head = source.linear(spec.head)
        self.layers = map_on(device, load_layer, range(spec.layers))
        final_norm = source.norm(f"{body}.norm")
        self._input_norms = [*(layer.norms["input_layernorm"] for layer in self.layers), final_norm]
        pieces: list[Linear | Norm] = [head, final_norm]
        for layer in self.layers:
            pieces += [layer.qkv.linear, layer.out, layer.gate_up, layer.down]
            pieces += layer.norms.values()
        self.weights = Weights(spec, embedding, pieces, self.embed_scale())

    @classmethod
    def lacks(cls, model: ModelConfig) -> str | None:
        """Name an option in the model's config that this decoder does not have, if there is one."""
        activation = getattr(model.text, cls.activation_option)
        if activation not in cls.activations:
            return f"{cls.activation_option}={activation!r}"
        for rope in rope_parameters(model.text):
            if rope["rope_type"] not in _ROPE_TYPES:
                return f"rope_type={rope['rope_type']!r}"
            if rope.get("partial_rotary_factor") not in (None, 1):
                return f"partial_rotary_factor={rope['partial_rotary_factor']}"
        return None

    def forward(self, inputs: Inputs, ops: Ops[BatchT], batch: BatchT) -> Tensor:
        residual = inputs.embedded
        x = ops.norm(residual, self._input_norms[0], batch)
        for layer, next_norm in zip(self.layers, self._input_norms[1:], strict=True):
            x = self.block(x, residual, layer, next_norm, ops, batch)
        return x

    @abstractmethod
    def block(
        self,
        x: Tensor,
        residual: Tensor,
        layer: Layer,
        next_norm: Norm,
        ops: Ops[BatchT],
        batch: BatchT,
    ) -> Tensor:
        """Run one layer on its normalised input `x`, and add to `residual` in place.

        Return `next_norm` of the new residual, which is the next layer's `x`.
        """

    def logits(self, hidden: Tensor, head: Head) -> Tensor:
        return head(hidden)

    def embed_scale(self) -> float:
        return 1.0

    def rotary_embedding(self, body: Any, index: int) -> tuple[Any, *tuple[str, ...]]:
        """Return transformers' rotary module for a layer, and any further arguments it takes."""
        return (body.rotary_emb,)

    def _rope_tables(self, body: Any, max_length: int, device: torch.device) -> list[Tensor]:
        """Return each layer's table. Layers that rotate alike share one."""
        calls = [self.rotary_embedding(body, index) for index in range(self.model.spec.layers)]
        tables: dict[Hashable, Tensor] = {}
        for call in dict.fromkeys(calls):
            rotary, *arguments = call
            cos, sin = rotary(torch.empty(0), torch.arange(max_length)[None], *arguments)
            half = cos.shape[2] // 2  # transformers repeats each angle for the second half.
            tables[call] = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1).to(device)
        return [tables[call] for call in calls]


@dataclass(frozen=True)
class _Source:
    """Moves tensors out of transformers' model, which then no longer holds them."""

    loaded: Any
    model: ModelConfig
    device: torch.device
    dtype: torch.dtype
    lay_out: LayOut

    def take(self, parameter: str, *modules: str) -> Tensor:
        parts = []
        for module in map(self.loaded.get_submodule, modules):
            parts.append(getattr(module, parameter).data.to(self.device).to(self.dtype))
            delattr(module, parameter)
        return torch.cat(parts)  # This copies even one part, so nothing stays mapped to the file.

    def linear(self, *modules: str) -> Linear:
        specs = [self.model.spec.modules[module] for module in modules]
        weight = self._merged(modules)
        bias = self.take("bias", *modules) if specs[0].bias else None
        return Linear(weight, bias, modules, tuple(spec.outputs for spec in specs))

    def norm(self, module: str) -> Norm:
        return Norm(self.take("weight", module), None, module, self.model.trace.norms[module])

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
