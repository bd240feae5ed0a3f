"""A layer's experts, as the `moe` op takes them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from adapters.spec import DOWN, GATE, UP, ExpertSizes
from engines.native.weights.weight import Weight

Activation = Literal["silu", "gelu"]
"""GELU is its tanh approximation."""


@dataclass(frozen=True, eq=False)
class Experts:
    """Each expert computes `down(activation(gate(x)) * up(x))`."""

    module: str
    sizes: ExpertSizes
    activation: Activation
    gate_up: Weight
    """Its rows are the first expert's gate projection, its up projection, and so on."""
    down: Weight

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(f"{self.module}.{projection}" for projection in (GATE, UP, DOWN))

    @property
    def kind(self) -> Hashable:
        return self.sizes, self.activation, self.gate_up.kind, self.down.kind

    def matrix(self, projection: str, expert: int) -> Tensor:
        """Return one expert's projection as a plain [outputs, inputs] matrix."""
        outputs, _ = self.sizes.shape_of(projection)
        if projection == DOWN:
            return self.down.dequantize(slice(expert * outputs, (expert + 1) * outputs))
        start = (2 * expert + (projection == UP)) * outputs
        return self.gate_up.dequantize(slice(start, start + outputs))


@dataclass(frozen=True, eq=False)
class TopKExperts:
    """A row goes to the experts with the highest logits. Of equal logits, the first one wins."""

    experts: Experts
    top_k: int
    renormalize: bool
    """If this is true, the softmax that weighs the experts is over the chosen ones alone."""

    @property
    def modules(self) -> tuple[str, ...]:
        return self.experts.modules

    @property
    def kind(self) -> Hashable:
        return self.experts.kind, self.top_k, self.renormalize
