"""Mixtral's block, which Qwen3-MoE shares. It is Llama's, with experts in place of the MLP."""

from torch import Tensor

from engines.native.backends.interface import BatchT, Ops
from engines.native.models.fused import FusedDecoder
from engines.native.models.layer_parts import Layer, Mlp, Moe, SelfAttention
from engines.native.models.llama import add_attention, add_mlp
from engines.native.models.part_reader import PartReader
from engines.native.weights.layers import Norm


class Mixtral(FusedDecoder[SelfAttention, Mlp | Moe]):
    model_types = ("mixtral", "qwen3_moe")
    activations = ("silu", "swish")

    def read_parts(
        self, reader: PartReader, name: str, index: int
    ) -> tuple[SelfAttention, Mlp | Moe]:
        text = self.model.text
        renormalize = text.model_type == "mixtral" or text.norm_topk_prob
        attention = self.read_self_attention(reader, name, index)
        return attention, reader.mlp_or_moe(f"{name}.mlp", renormalize)

    def block(
        self,
        x: Tensor,
        residual: Tensor,
        layer: Layer[SelfAttention, Mlp | Moe],
        next_norm: Norm,
        ops: Ops[BatchT],
        batch: BatchT,
    ) -> Tensor:
        mlp_norm = layer.norms["post_attention_layernorm"]
        x = add_attention(x, residual, layer.attention, mlp_norm, ops, batch)
        return feed_forward(x, residual, layer.mlp, next_norm, ops, batch)


def feed_forward(
    x: Tensor, residual: Tensor, mlp: Mlp | Moe, next_norm: Norm, ops: Ops[BatchT], batch: BatchT
) -> Tensor:
    """Add the result of an MLP or of experts to `residual`, and return the norm of the sum."""
    if isinstance(mlp, Mlp):
        return add_mlp(x, residual, mlp, next_norm, ops, batch)
    y = ops.top_k_moe(x, ops.linear(x, mlp.router, batch), mlp.experts, batch)
    if mlp.shared:
        expert, gate = mlp.shared
        shared = ops.linear(ops.gate_up_silu(x, expert.gate_up, batch), expert.down, batch)
        y += ops.sigmoid_gate(shared, ops.linear(x, gate, batch), batch)
    return ops.add_rms_norm(y, residual, next_norm, batch)
