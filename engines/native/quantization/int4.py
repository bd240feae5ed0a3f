"""What AWQ, GPTQ and W4A16 share. They hold the same numbers, packed in different ways."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from engines.native.quantization.scheme import Format, UnsupportedSchemeError
from engines.native.quantization.stored import FLOATS, StoredModule, copy_to
from engines.native.weights.int4 import Int4Weight
from engines.native.weights.nibbles import pack_nibbles, packed_bytes

WHOLE_ROW = -1
"""This group size means one scale for each output."""
PER_WORD = 8
"""An int32 holds this many codes."""
SYMMETRIC_ZERO = 8


@dataclass(frozen=True)
class Int4Format(Format):
    group_sizes: tuple[int, ...]
    """The config allows these, and the shape of a module's scales picks one."""

    bits = 4
    codes_part: ClassVar[str]
    scales_part: ClassVar[str]
    scales_by_output: ClassVar[bool] = False
    """True if the scales are stored as [outputs, groups], and not as [groups, outputs]."""

    def __post_init__(self) -> None:
        for size in self.group_sizes:
            if size <= 0 and size != WHOLE_ROW:
                raise UnsupportedSchemeError(f"4 bits with group_size={size}")

    @property
    def name(self) -> str:
        return "4 bits " + " or ".join(
            "by channel" if size == WHOLE_ROW else f"in groups of {size}"
            for size in self.group_sizes
        )

    @abstractmethod
    def codes(self, stored: StoredModule, device: torch.device) -> Tensor:
        """Return uint8 [outputs, inputs]."""

    @abstractmethod
    def zeros(self, stored: StoredModule, groups: int, device: torch.device) -> Tensor | None:
        """Return uint8 [groups, outputs], or None if the module is symmetric."""

    def order(self, stored: StoredModule, group_size: int) -> Tensor | None:
        """Return the inputs sorted by group, or None if they are in that order already."""
        return None

    def holds(self, stored: StoredModule) -> bool:
        return self.codes_part in stored.tensors

    def nbytes(self, stored: StoredModule, dtype: torch.dtype) -> int:
        scales, group_size = self._scales(stored)
        order = self.order(stored, group_size)
        size = packed_bytes(*self.shape(stored)) + 2 * scales.numel() * dtype.itemsize
        return size if order is None else size + order.nbytes

    def read(self, stored: StoredModule, device: torch.device, dtype: torch.dtype) -> Int4Weight:
        _, inputs = self.shape(stored)
        scales, group_size = self._scales(stored)
        scales = copy_to(scales, device).to(dtype)
        if self.scales_by_output:
            scales = scales.T.contiguous()
        stored.finite(self.scales_part, scales)
        zeros = self.zeros(stored, len(scales), device)
        if zeros is None:
            zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
        codes, order = self.codes(stored, device), self.order(stored, group_size)
        if order is not None:
            order = order.to(device)
            codes = codes.index_select(1, order)
        words = pack_nibbles(codes.contiguous())
        groups = torch.stack([scales, zeros.to(dtype)], dim=2).contiguous()
        return Int4Weight(words, groups, inputs, group_size, dtype, order)

    def _scales(self, stored: StoredModule) -> tuple[Tensor, int]:
        """Return the scales as they are stored, and the size of their groups."""
        outputs, inputs = self.shape(stored)
        sizes = [inputs if size == WHOLE_ROW else size for size in self.group_sizes]
        allowed: dict[tuple[int, ...], int] = {}
        # If two sizes give the same number of groups, one that divides the row is preferred.
        for size in sorted(sizes, key=lambda size: inputs % size):
            groups = math.ceil(inputs / size)
            shape = (outputs, groups) if self.scales_by_output else (groups, outputs)
            allowed.setdefault(shape, size)
        scales = stored.get(self.scales_part, FLOATS, *allowed)
        return scales, allowed[tuple(scales.shape)]


def unpack_words(words: Tensor) -> Tensor:
    """Turn int32 [rows, words] into uint8 [rows, 8 * words], with the lowest nibble first."""
    pairs = words.reshape(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).view(len(words), -1)


def order_by_group(stored: StoredModule, part: str, inputs: int, group_size: int) -> Tensor | None:
    """Sort the inputs by the tensor `part`, which gives the group of each."""
    groups = stored.get(part, [torch.int32, torch.int64], (inputs,)).long()
    in_order = torch.arange(inputs) // group_size
    if groups.equal(in_order):
        return None
    order = groups.argsort(stable=True)
    if not groups[order].equal(in_order):
        raise stored.fault(part, f"does not put {group_size} inputs in each group")
    return order
