"""A layer of Gated DeltaNet, the linear attention of Qwen3.5, as the `gated_delta` op takes it.

A token's projections lie side by side: its queries, keys and values, then `z`, `b` and `a`. The
first three pass a short causal convolution and SiLU. Queries and keys are then scaled to length 1,
and queries also by `key_dim ** -0.5`. For each token, each head does this in float32:

    state *= exp(decay * softplus(a + dt_bias))
    state += outer(sigmoid(b) * (value - state @ key), key)
    output = rms_norm(state @ query) * silu(z)
"""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

NORM_EPS = 1e-6
PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    """Adjacent value heads share one head of queries and keys."""
    key_dim: int
    value_dim: int
    taps: int
    """The convolution sees this many tokens."""

    @property
    def widths(self) -> list[int]:
        """The widths of the queries, the keys and the values, which lie side by side."""
        return [*[self.key_heads * self.key_dim] * 2, self.value_heads * self.value_dim]

    @property
    def projection_widths(self) -> list[int]:
        """The widths of `PROJECTIONS`."""
        return [sum(self.widths), self.widths[-1], self.value_heads, self.value_heads]

    @property
    def mixed_width(self) -> int:
        """The delta rule takes this much for a token: its queries, keys, values, `b` and `a`."""
        return sum(self.widths) + 2 * self.value_heads

    @property
    def history_shape(self) -> tuple[int, int]:
        """A sequence keeps the convolution's inputs for its last few tokens."""
        return self.taps - 1, sum(self.widths)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.value_dim, self.key_dim


@dataclass(frozen=True, eq=False)
class DeltaNet:
    spec: DeltaNetSpec
    state_layer: int
    """The layer of the state cache that it uses."""
    convolution: Tensor  # [taps, channels], with the oldest token's weights first
    decay: Tensor  # float32 [value heads], all negative
    dt_bias: Tensor  # float32 [value heads]
    norm: Tensor  # [value_dim]
    eps: float

    @property
    def modules(self) -> tuple[str, ...]:
        return ()

    @property
    def kind(self) -> Hashable:
        return self.spec
