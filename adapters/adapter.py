"""This module defines a validated adapter, which has one form whatever files it came from.

Modules carry the base model's Hugging Face names: `model.layers.0.self_attn.q_proj`,
`transformer.wte`, `lm_head`. The embedding and the head are always separate entries here: where
PEFT would tie a change to both, the reader lists it under both.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from adapters.identity import AdapterInfo

CLASSIFIER = "score"
"""This is transformers' name for a classifier head, which no base model has."""


@dataclass(frozen=True)
class LowRank:
    """This is one module's low-rank update, as CPU tensors in the file's dtype.

    A linear module with weight `W` and bias `c` computes `g * (W x + scale * (b a x + bias)) + c`,
    where `g` is 1, or with DoRA `magnitude / row_norms(W + scale * b a)`. The embedding is the same
    with `x` one-hot and `W` its transposed table. The shapes below hold for GPT-2's Conv1D too.

    For experts, `a` and `b` have one more axis in front. It is the experts, or has size 1 if they
    share that factor.
    """

    a: Tensor  # The shape is [rank, inputs].
    b: Tensor  # The shape is [outputs, rank].
    scale: float
    magnitude: Tensor | None = None  # The shape is [outputs].
    bias: Tensor | None = None  # The shape is [outputs].

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@dataclass(frozen=True)
class TokenRows:
    """These trained rows replace some rows of the embedding or the head."""

    token_ids: Tensor  # The shape is [count], and the dtype is int64.
    rows: Tensor  # The shape is [count, hidden].


@dataclass(frozen=True)
class Adapter:
    """An engine applies `replaced` first, then `token_rows`, then `low_rank`."""

    info: AdapterInfo
    low_rank: Mapping[str, LowRank]
    """The keys are module names."""
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    """The keys are parameter names: a norm's weight, the embedding, the head or a bias."""
    token_rows: Mapping[str, TokenRows] = field(default_factory=dict)
    """The keys are module names."""
    classifier: Tensor | None = None
    """This [labels, hidden] matrix scores the prompt's last hidden state, in place of the head."""
    vocab_size: int | None = None
    """If the embedding and the head were resized for training, they have this many rows."""
