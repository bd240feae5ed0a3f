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
        qkv, mlp_norm = layer.attention.qkv, layer.norms["post_attention_layernorm"]
        x = ops.attend(ops.qkv_rope_store(x, qkv, batch), qkv.attention, batch)
        x = ops.linear_add_rms_norm(x, layer.attention.out, residual, mlp_norm, batch)
        x = ops.gate_up_silu(x, layer.mlp.gate_up, batch)
        return ops.linear_add_rms_norm(x, layer.mlp.down, residual, next_norm, batch)
