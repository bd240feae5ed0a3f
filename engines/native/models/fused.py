"""The fused decoder: merged q/k/v and gate/up matrices, with the work between GEMMs fused.

A family subclasses `FusedDecoder` with its parts and its block, and is listed in `families.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from engines.native.backends.interface import BatchT, Ops
from engines.native.execution.batch import Inputs
from engines.native.models.config import ModelConfig
from engines.native.models.decoder import Head
from engines.native.models.hf_config import rope_parameters
from engines.native.models.layer_parts import AttentionT, Layer, MlpT, SelfAttention
from engines.native.models.loader import map_on
from engines.native.models.part_reader import PartReader
from engines.native.weights.dense import LayOut
from engines.native.weights.layers import Linear, Norm, Weights

# `dynamic` equals `default` up to max_position_embeddings, which is as far as the engine goes.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


class FusedDecoder(ABC, Generic[AttentionT, MlpT]):
    model_types: ClassVar[tuple[str, ...]]
    """For a vision checkpoint, both its own type and its text model's must be listed."""
    activations: ClassVar[tuple[str, ...]]
    activation_option: ClassVar[str] = "hidden_act"
    partial_rope: ClassVar[bool] = False
    """True if the family obeys `partial_rotary_factor`, and rotates only a part of each head."""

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
        reader = PartReader(loaded, model, device, dtype, lay_out)
        self._ropes = self._rope_tables(loaded.get_submodule(body), max_length, device)

        def read_layer(index: int) -> Layer[AttentionT, MlpT]:
            name = f"{body}.layers.{index}"
            own_norms = [one for one in model.trace.norms if one.rpartition(".")[0] == name]
            norms = {one.rpartition(".")[2]: reader.norm(one) for one in own_norms}
            return Layer(*self.read_parts(reader, name, index), norms)

        embedding = reader.take("weight", spec.embedding)
        if spec.tied:
            del loaded.get_submodule(spec.head).weight
            reader.pieces[spec.head] = Linear(lay_out(embedding), None, (spec.head,), (spec.vocab,))
        else:
            reader.linear(spec.head)
        self.layers = map_on(device, read_layer, range(spec.layers))
        final_norm = reader.norm(f"{body}.norm")
        self._input_norms = [*(layer.norms["input_layernorm"] for layer in self.layers), final_norm]
        pieces = [reader.pieces[module] for module in spec.modules if module in reader.pieces]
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
            if not cls.partial_rope and rope.get("partial_rotary_factor") not in (None, 1):
                return f"partial_rotary_factor={rope['partial_rotary_factor']}"
        return None

    def forward(self, inputs: Inputs, ops: Ops[BatchT], batch: BatchT) -> Tensor:
        x = self._earlier_layers(inputs.embedded, ops, batch)
        return self.last_layer(x, inputs.embedded, ops, batch)

    @property
    def ends_with_attention(self) -> bool:
        return isinstance(self.layers[-1].attention, SelfAttention)

    def up_to_last_layer(self, inputs: Inputs, ops: Ops[BatchT], batch: BatchT) -> Tensor:
        """Store every layer's keys and values, and return the last layer's `x`.

        The embeddings become its `residual`.
        """
        attention = self.layers[-1].attention
        assert isinstance(attention, SelfAttention)
        x = self._earlier_layers(inputs.embedded, ops, batch)
        self.store_kv(x, attention, ops, batch)
        return x

    def last_layer(self, x: Tensor, residual: Tensor, ops: Ops[BatchT], batch: BatchT) -> Tensor:
        return self.block(x, residual, self.layers[-1], self._input_norms[-1], ops, batch)

    def store_kv(
        self, x: Tensor, attention: SelfAttention, ops: Ops[BatchT], batch: BatchT
    ) -> None:
        """Store the keys and values as `block` would, and do no more."""
        ops.qkv_rope_store(x, attention.qkv, batch)

    @abstractmethod
    def read_parts(self, reader: PartReader, name: str, index: int) -> tuple[AttentionT, MlpT]:
        """Read the attention and the MLP of the layer with this name and number."""

    def read_self_attention(self, reader: PartReader, name: str, index: int) -> SelfAttention:
        attention = self.model.trace.attention_by_layer[index]
        return reader.self_attention(f"{name}.self_attn", self._ropes[index], attention)

    @abstractmethod
    def block(
        self,
        x: Tensor,
        residual: Tensor,
        layer: Layer[AttentionT, MlpT],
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

    def _earlier_layers(self, residual: Tensor, ops: Ops[BatchT], batch: BatchT) -> Tensor:
        x = ops.norm(residual, self._input_norms[0], batch)
        for layer, next_norm in zip(self.layers[:-1], self._input_norms[1:-1], strict=True):
            x = self.block(x, residual, layer, next_norm, ops, batch)
        return x

    def _rope_tables(self, body: Any, max_length: int, device: torch.device) -> list[Tensor]:
        """Return each layer's table. Layers that rotate alike share one."""
        calls = [self.rotary_embedding(body, index) for index in range(self.model.spec.layers)]
        tables: dict[Hashable, Tensor] = {}
        for call in dict.fromkeys(calls):
            rotary, *arguments = call
            positions = torch.arange(max_length)[None]
            if hasattr(rotary, "mrope_section"):  # An image's tokens have three positions each.
                positions = positions.expand(3, 1, -1)
            cos, sin = rotary(torch.empty(0), positions, *arguments)
            half = cos.shape[2] // 2  # transformers repeats each angle for the second half.
            tables[call] = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1).to(device)
        return [tables[call] for call in calls]


AnyFusedDecoder = FusedDecoder[Any, Any]
