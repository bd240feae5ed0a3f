"""A validated adapter, in one form whatever files it came from.

Modules carry the base model's Hugging Face names: `model.layers.0.self_attn.q_proj`,
`model.embed_tokens`, `lm_head`. The embedding and the head are always separate entries here: where
PEFT would tie a change to both, the reader lists it under both.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from adapters.identity import AdapterInfo


@dataclass(frozen=True)
class LowRank:
    """One module's update, as CPU tensors in the file's dtype.

    A linear module with weight `W` and bias `c` computes `g * (W x + scale * (b a x + bias)) + c`,
    where `g` is 1, or with DoRA `magnitude / row_norms(W + scale * b a)`. The embedding is the same
    with `x` one-hot and `W` its transposed table.
    """

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    magnitude: Tensor | None = None  # [outputs]
    bias: Tensor | None = None  # [outputs]

    @property
    def rank(self) -> int:
        return self.a.shape[0]


@dataclass(frozen=True)
class TokenRows:
    """Trained rows that stand in for some rows of the embedding or the head."""

    token_ids: Tensor  # [count], int64
    rows: Tensor  # [count, hidden]


@dataclass(frozen=True)
class Adapter:
    """`replaced` applies first, then `token_rows`, then `low_rank`."""

    info: AdapterInfo
    low_rank: Mapping[str, LowRank]
    """By module name."""
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    """By parameter name: any norm's weight, the embedding, the head, a projection's bias."""
    token_rows: Mapping[str, TokenRows] = field(default_factory=dict)
    """By module name."""
