"""4-bit integers with a scale and a zero point for each group of inputs: AWQ, GPTQ and W4A16."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from engines.native.weights.nibbles import for_each_input, unpack_nibbles
from engines.native.weights.quantized import QuantizedWeight


@dataclass(frozen=True, eq=False)
class Int4Weight(QuantizedWeight):
    """A value is `(code - zero) * scale`."""

    words: Tensor  # as `pack_nibbles` returns them
    groups: Tensor  # [groups, outputs, 2], in `dtype`
    """Each scale lies beside its zero point, so that a kernel gets both in one load."""
    inputs: int
    group_size: int
    """The last group may be shorter."""
    dtype: torch.dtype
    order: Tensor | None = None
    """With GPTQ's `desc_act`, the columns are stored sorted by group.

    Stored column `k` is then input `order[k]`. The dtype is int64.
    """

    @property
    def outputs(self) -> int:
        return self.words.shape[1]

    @property
    def scales(self) -> Tensor:
        return self.groups[..., 0]

    @property
    def zeros(self) -> Tensor:
        return self.groups[..., 1]

    @property
    def kind(self) -> Hashable:
        return type(self), self.group_size, self.order is None

    def followed_by(self, others: Sequence[Self]) -> Self | None:
        for other in others:
            if self.order is not None and not self.order.equal(other.order):  # type: ignore[arg-type]
                return None
        parts = [self, *others]
        return replace(
            self,
            words=torch.cat([part.words for part in parts], dim=1),
            groups=torch.cat([part.groups for part in parts], dim=1),
        )

    def in_float32(self, start: int, stop: int) -> Tensor:
        scales, zeros = (
            for_each_input(of_groups[:, start:stop], self.group_size, self.inputs)
            for of_groups in (self.scales, self.zeros)
        )
        stored = (unpack_nibbles(self.words[:, start:stop], self.inputs).float() - zeros) * scales
        if self.order is None:
            return stored
        return torch.empty_like(stored).index_copy_(1, self.order, stored)
