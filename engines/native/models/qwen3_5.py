"""Qwen3.5's block, dense or with experts. Most layers are Gated DeltaNet, and the rest attend."""

from torch import Tensor

from engines.native.backends.interface import BatchT, Ops
from engines.native.models.fused import FusedDecoder
from engines.native.models.layer_parts import Layer, LinearAttention, Mlp, Moe, SelfAttention
from engines.native.models.mixtral import feed_forward
from engines.native.models.part_reader import PartReader
from engines.native.weights.layers import Norm


class Qwen35(FusedDecoder[SelfAttention | LinearAttention, Mlp | Moe]):
    model_types = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
    activations = ("silu",)
    partial_rope = True

    def read_parts(
        self, reader: PartReader, name: str, index: int
    ) -> tuple[SelfAttention | LinearAttention, Mlp | Moe]:
        mlp = reader.mlp_or_moe(f"{name}.mlp", renormalize=True)
        if f"{name}.linear_attn" in self.model.trace.delta_nets:
            return reader.linear_attention(f"{name}.linear_attn"), mlp
        return self.read_self_attention(reader, name, index), mlp

    def block(
        self,
        x: Tensor,
        residual: Tensor,
        layer: Layer[SelfAttention | LinearAttention, Mlp | Moe],
        next_norm: Norm,
        ops: Ops[BatchT],
        batch: BatchT,
    ) -> Tensor:
        attention, mlp_norm = layer.attention, layer.norms["post_attention_layernorm"]
        if isinstance(attention, LinearAttention):
            projected = ops.linear(x, attention.projections, batch)
            x = ops.gated_delta(projected, attention.delta_net, batch)
        else:
            gates = x.new_empty(len(x), attention.out.inputs)
            queries = ops.gated_qkv_rope_store(x, gates, attention.qkv, batch)
            x = ops.sigmoid_gate(ops.attend(queries, attention.qkv.attention, batch), gates, batch)
        x = ops.linear_add_rms_norm(x, attention.out, residual, mlp_norm, batch)
        return feed_forward(x, residual, layer.mlp, next_norm, ops, batch)

    def store_kv(
        self, x: Tensor, attention: SelfAttention, ops: Ops[BatchT], batch: BatchT
    ) -> None:
        ops.gated_qkv_rope_store(x, x.new_empty(len(x), attention.out.inputs), attention.qkv, batch)
