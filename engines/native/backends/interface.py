"""The ops that decoders are written against. Every op applies each row's own adapter."""

from typing import Protocol, TypeVar

from torch import Tensor

from engines.native.execution.batch import Span
from engines.native.weights.delta_net import DeltaNet
from engines.native.weights.experts import Experts, TopKExperts
from engines.native.weights.layers import Attention, Linear, Norm, QkvProjection

BatchT = TypeVar("BatchT")
"""What a back end makes of a list of spans. It is passed to each op."""


class LlamaOps(Protocol[BatchT]):
    """The five ops of Llama's block, which every back end has. Activations are [rows, width]."""

    def prepare(self, spans: list[Span]) -> BatchT: ...

    def norm(self, x: Tensor, norm: Norm, batch: BatchT) -> Tensor:
        """Normalise the last axis. There may be further axes between the rows and that one."""

    def qkv_rope_store(self, x: Tensor, qkv: QkvProjection, batch: BatchT) -> Tensor:
        """Project and rotate, store the keys and values in the KV cache, and return the queries."""

    def attend(self, queries: Tensor, attention: Attention, batch: BatchT) -> Tensor:
        """Run paged attention. The rows' own keys and values must have been stored."""

    def gate_up_silu(self, x: Tensor, linear: Linear, batch: BatchT) -> Tensor:
        """Return `silu(gate(x)) * up(x)`."""

    def linear_add_rms_norm(
        self, x: Tensor, linear: Linear, residual: Tensor, norm: Norm, batch: BatchT
    ) -> Tensor:
        """Add `linear(x)` to `residual` in place, and return the norm of the sum."""


class Ops(LlamaOps[BatchT], Protocol[BatchT]):
    """All the ops. The C back end lacks these further ones."""

    def linear(self, x: Tensor, linear: Linear, batch: BatchT) -> Tensor:
        """Return the base GEMM plus each row's LoRA delta."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, batch: BatchT) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def gate_up_gelu(self, x: Tensor, linear: Linear, batch: BatchT) -> Tensor:
        """Return `gelu(gate(x)) * up(x)`, with GELU's tanh approximation."""

    def moe(
        self, x: Tensor, expert_ids: Tensor, routing: Tensor, experts: Experts, batch: BatchT
    ) -> Tensor:
        """Return the sum of each row's experts, each times its weight in `routing`.

        `expert_ids` and `routing` are [rows, top_k].
        """

    def top_k_moe(self, x: Tensor, logits: Tensor, routed: TopKExperts, batch: BatchT) -> Tensor:
        """Choose each row's experts by the router's logits, and then do as `moe` does."""

    def gated_delta(self, projected: Tensor, layer: DeltaNet, batch: BatchT) -> Tensor:
        """Run a layer of Gated DeltaNet between its projections, and advance each state."""

    def gated_qkv_rope_store(
        self, x: Tensor, gates: Tensor, qkv: QkvProjection, batch: BatchT
    ) -> Tensor:
        """This is `qkv_rope_store` where a gate follows each query head. Those go to `gates`."""

    def sigmoid_gate(self, x: Tensor, gates: Tensor, batch: BatchT) -> Tensor:
        """Return `x * sigmoid(gates)`. There is a gate for each value, or one for each row."""

    def store_kv(self, keys: Tensor, values: Tensor, attention: Attention, batch: BatchT) -> None:
        """Write [rows, KV heads, head_dim] of keys and of values to the rows' slots."""
