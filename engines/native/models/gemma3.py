"""Gemma 3's block. A norm follows each branch, so the branches' last GEMMs are not fused."""

from typing import Any

from torch import Tensor

from engines.native.backends.interface import BatchT, Ops
from engines.native.models.decoder import Head
from engines.native.models.fused import FusedDecoder
from engines.native.models.layer_parts import DenseLayer, Mlp, SelfAttention
from engines.native.models.part_reader import PartReader
from engines.native.weights.layers import Norm


class Gemma3(FusedDecoder[SelfAttention, Mlp]):
    model_types = ("gemma3", "gemma3_text")
    activations = ("gelu_pytorch_tanh",)
    activation_option = "hidden_activation"

    def read_parts(self, reader: PartReader, name: str, index: int) -> tuple[SelfAttention, Mlp]:
        return self.read_self_attention(reader, name, index), reader.mlp(f"{name}.mlp")

    def block(
        self,
        x: Tensor,
        residual: Tensor,
        layer: DenseLayer,
        next_norm: Norm,
        ops: Ops[BatchT],
        batch: BatchT,
    ) -> Tensor:
        qkv, norms = layer.attention.qkv, layer.norms
        x = ops.attend(ops.qkv_rope_store(x, qkv, batch), qkv.attention, batch)
        x = ops.linear(x, layer.attention.out, batch)
        x = ops.norm(x, norms["post_attention_layernorm"], batch)
        x = ops.add_rms_norm(x, residual, norms["pre_feedforward_layernorm"], batch)
        x = ops.gate_up_gelu(x, layer.mlp.gate_up, batch)
        x = ops.linear(x, layer.mlp.down, batch)
        x = ops.norm(x, norms["post_feedforward_layernorm"], batch)
        return ops.add_rms_norm(x, residual, next_norm, batch)

    def logits(self, hidden: Tensor, head: Head) -> Tensor:
        logits = head(hidden)
        if softcap := getattr(self.model.hf, "final_logit_softcapping", None):
            logits.div_(softcap).tanh_().mul_(softcap)
        return logits

    def embed_scale(self) -> float:
        return float(self.model.text.hidden_size**0.5)

    def rotary_embedding(self, body: Any, index: int) -> tuple[Any, *tuple[str, ...]]:
        layer_type = self.model.text.layer_types[index]
        if not hasattr(body, "rotary_emb_local"):
            return body.rotary_emb, layer_type
        # transformers 4 has a module for each type of layer.
        return (body.rotary_emb_local if layer_type == "sliding_attention" else body.rotary_emb,)
