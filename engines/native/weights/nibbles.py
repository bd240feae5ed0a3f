"""The one layout into which every 4-bit format is repacked.

A row is cut into runs of 128 inputs, and a run into four planes of 32. Word `j` of a run holds the
`j`th code of each plane, the first plane in its lowest bits. So a kernel gets 32 adjacent inputs
from a shift and a mask, with no shuffle.

The words are stored run by run, so the rows that a kernel reads at once are adjacent in memory.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PLANE = 32
RUN = 4 * PLANE


def pack_nibbles(codes: Tensor) -> Tensor:
    """Turn uint8 [outputs, inputs] of 0 to 15 into int16 [runs, outputs, 32]."""
    planes = F.pad(codes, (0, -codes.shape[1] % RUN)).unflatten(1, (-1, 2, 2, PLANE))
    pairs: Tensor = planes[:, :, :, 0] | planes[:, :, :, 1] << 4
    return pairs.permute(1, 0, 3, 2).flatten(2).contiguous().view(torch.int16)


def packed_bytes(outputs: int, inputs: int) -> int:
    return outputs * (inputs + -inputs % RUN) // 2


def unpack_nibbles(words: Tensor, inputs: int) -> Tensor:
    pairs = words.view(torch.uint8).unflatten(2, (PLANE, 2)).permute(1, 0, 3, 2)
    return torch.stack([pairs & 15, pairs >> 4], dim=3).flatten(1)[:, :inputs]


def for_each_input(of_groups: Tensor, group_size: int, inputs: int) -> Tensor:
    """Spread [groups, outputs] to [outputs, inputs]."""
    return of_groups.T.repeat_interleave(group_size, dim=1)[:, :inputs]
