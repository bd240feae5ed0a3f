"""Lists one call of each kind that a decoder makes to the ops, without computing anything.

The start-up check and the compilation of kernels both work from this list, so neither has to know
which decoder is running.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Generator, Tensor

from engines.native.execution.batch import Inputs, Span
from engines.native.models.decoder import Decoder
from engines.native.weights.delta_net import DeltaNet
from engines.native.weights.experts import Experts, TopKExperts
from engines.native.weights.layers import Attention, Linear, Norm, QkvProjection

Argument = Tensor | Linear | Norm | Attention | QkvProjection | Experts | TopKExperts | DeltaNet


@dataclass(frozen=True)
class OpCall:
    op: str
    arguments: tuple[Argument, ...]
    """The tensors are activations of one row. The batch is not among the arguments."""

    @property
    def modules(self) -> list[str]:
        """The modules whose adapters the op applies."""
        layers = [one for one in self.arguments if not isinstance(one, Tensor)]
        return [module for layer in layers for module in layer.modules]

    @property
    def linear(self) -> Linear | None:
        for argument in self.arguments:
            if isinstance(argument, QkvProjection):
                return argument.linear
            if isinstance(argument, Linear):
                return argument
        return None

    @property
    def attention(self) -> Attention | None:
        for argument in self.arguments:
            if isinstance(argument, QkvProjection):
                return argument.attention
            if isinstance(argument, Attention):
                return argument
        return None

    @property
    def delta_net(self) -> DeltaNet | None:
        return next((one for one in self.arguments if isinstance(one, DeltaNet)), None)

    def with_activations(self, make: Callable[[Tensor], Tensor]) -> list[Argument]:
        """Return the arguments, with `make(row)` in the place of each activation."""
        return [make(one) if isinstance(one, Tensor) else one for one in self.arguments]

    def with_zeros(self, rows: int) -> list[Argument]:
        return self.with_activations(lambda row: row.new_zeros(rows, *row.shape[1:]))

    def with_noise(self, rows: int, generator: Generator) -> list[Argument]:
        def noise(row: Tensor) -> Tensor:
            empty = row.new_empty(rows, *row.shape[1:])
            if empty.is_floating_point():
                return empty.normal_(generator=generator)
            # The only integers that an op takes are the ids of experts.
            (experts,) = (one for one in self.arguments if isinstance(one, Experts))
            return empty.random_(experts.sizes.count, generator=generator)

        return self.with_activations(noise)


def list_op_calls(decoder: Decoder) -> list[OpCall]:
    recorder = _Recorder()
    decoder.forward(Inputs.zeros(1, decoder.weights.embedding), recorder, None)
    return list(recorder.calls.values())


class _Recorder:
    """Each op notes its arguments, and returns zeros of the right shape."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, OpCall] = {}

    def prepare(self, spans: list[Span]) -> None:
        pass

    def linear(self, x: Tensor, linear: Linear, batch: Any) -> Tensor:
        self._note("linear", x, linear)
        return x.new_zeros(1, sum(linear.widths))

    def norm(self, x: Tensor, norm: Norm, batch: Any) -> Tensor:
        self._note("norm", x, norm)
        return x.new_zeros(x.shape)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, batch: Any) -> Tensor:
        self._note("add_rms_norm", x, residual, norm)
        return x.new_zeros(x.shape)

    def linear_add_rms_norm(
        self, x: Tensor, linear: Linear, residual: Tensor, norm: Norm, batch: Any
    ) -> Tensor:
        self._note("linear_add_rms_norm", x, linear, residual, norm)
        return x.new_zeros(residual.shape)

    def qkv_rope_store(self, x: Tensor, qkv: QkvProjection, batch: Any) -> Tensor:
        self._note("qkv_rope_store", x, qkv)
        return x.new_zeros(1, qkv.linear.widths[0])

    def store_kv(self, keys: Tensor, values: Tensor, attention: Attention, batch: Any) -> None:
        self._note("store_kv", keys, values, attention)

    def attend(self, queries: Tensor, attention: Attention, batch: Any) -> Tensor:
        self._note("attend", queries, attention)
        return queries.new_zeros(queries.shape)

    def gate_up_silu(self, x: Tensor, linear: Linear, batch: Any) -> Tensor:
        self._note("gate_up_silu", x, linear)
        return x.new_zeros(1, linear.widths[0])

    def gate_up_gelu(self, x: Tensor, linear: Linear, batch: Any) -> Tensor:
        self._note("gate_up_gelu", x, linear)
        return x.new_zeros(1, linear.widths[0])

    def moe(
        self, x: Tensor, expert_ids: Tensor, routing: Tensor, experts: Experts, batch: Any
    ) -> Tensor:
        self._note("moe", x, expert_ids, routing, experts)
        return x.new_zeros(x.shape)

    def top_k_moe(self, x: Tensor, logits: Tensor, routed: TopKExperts, batch: Any) -> Tensor:
        self._note("top_k_moe", x, logits, routed)
        return x.new_zeros(x.shape)

    def gated_delta(self, projected: Tensor, layer: DeltaNet, batch: Any) -> Tensor:
        self._note("gated_delta", projected, layer)
        return projected.new_zeros(1, layer.spec.widths[-1])

    def gated_qkv_rope_store(
        self, x: Tensor, gates: Tensor, qkv: QkvProjection, batch: Any
    ) -> Tensor:
        self._note("gated_qkv_rope_store", x, gates, qkv)
        return x.new_zeros(gates.shape)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, batch: Any) -> Tensor:
        self._note("sigmoid_gate", x, gates)
        return x.new_zeros(x.shape)

    def _note(self, op: str, *arguments: Argument) -> None:
        kinds = (one.shape if isinstance(one, Tensor) else one.kind for one in arguments)
        self.calls.setdefault((op, *kinds), OpCall(op, arguments))
