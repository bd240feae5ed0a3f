"""Llama's block, which Mistral and Qwen share."""

from torch import Tensor

from engines.native.backends.interface import BatchT, LlamaOps
from engines.native.models.fused import FusedDecoder
from engines.native.models.layer_parts import DenseLayer, Mlp, SelfAttention
from engines.native.models.part_reader import PartReader
from engines.native.weights.layers import Norm


class Llama(FusedDecoder[SelfAttention, Mlp]):
    model_types = ("llama", "mistral", "ministral", "mistral3", "qwen2", "qwen3")
    activations = ("silu", "swish")

    def read_parts(self, reader: PartReader, name: str, index: int) -> tuple[SelfAttention, Mlp]:
        return self.read_self_attention(reader, name, index), reader.mlp(f"{name}.mlp")

    def block(
        self,
        x: Tensor,
        residual: Tensor,
        layer: DenseLayer,
        next_norm: Norm,
        ops: LlamaOps[BatchT],
        batch: BatchT,
    ) -> Tensor:
        mlp_norm = layer.norms["post_attention_layernorm"]
        x = add_attention(x, residual, layer.attention, mlp_norm, ops, batch)
        return add_mlp(x, residual, layer.mlp, next_norm, ops, batch)


def add_attention(
    x: Tensor,
    residual: Tensor,
    attention: SelfAttention,
    next_norm: Norm,
    ops: LlamaOps[BatchT],
    batch: BatchT,
) -> Tensor:
    """Add the result of attention to `residual`, and return the norm of the sum."""
    x = ops.attend(ops.qkv_rope_store(x, attention.qkv, batch), attention.qkv.attention, batch)
    return ops.linear_add_rms_norm(x, attention.out, residual, next_norm, batch)


def add_mlp(
    x: Tensor, residual: Tensor, mlp: Mlp, next_norm: Norm, ops: LlamaOps[BatchT], batch: BatchT
) -> Tensor:
    """Add the result of the MLP to `residual`, and return the norm of the sum."""
    x = ops.gate_up_silu(x, mlp.gate_up, batch)
    return ops.linear_add_rms_norm(x, mlp.down, residual, next_norm, batch)
