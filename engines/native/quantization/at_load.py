"""--quantization: rounds a 16-bit checkpoint's matrices as they are loaded, on the device."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.quantization.scheme import Format, Scheme
from engines.native.quantization.stored import StoredModule
from engines.native.weights.fp8 import Fp8Weight
from engines.native.weights.nf4 import Nf4Weight

_PIECE = 2**22
"""About this many values are widened to float32 at a time, which bounds the temporary memory."""
_NF4_BLOCK = 64
_SCALES_BLOCK = 256
_NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""These are the quantiles of a normal distribution that the QLoRA paper lists."""


class _From16Bits(Format):
    parts = ("weight",)

    def holds(self, stored: StoredModule) -> bool:
        """Nothing in a checkpoint is stored like this. The loader chooses the modules."""
        return False

    def shape(self, stored: StoredModule) -> tuple[int, int]:
        outputs, inputs = stored.tensors["weight"].shape
        return outputs, inputs


class ToFp8(_From16Bits):
    bits = 8

    def nbytes(self, stored: StoredModule, dtype: torch.dtype) -> int:
        outputs, inputs = self.shape(stored)
        return outputs * (inputs + torch.float32.itemsize)

    def read(self, stored: StoredModule, device: torch.device, dtype: torch.dtype) -> Fp8Weight:
        matrix = stored.tensors["weight"].to(device).to(dtype).contiguous()
        pieces = matrix.split(max(1, _PIECE // matrix.shape[1]))
        first, *others = (Fp8Weight.quantize(piece, dtype) for piece in pieces)
        weight = first.followed_by(others)
        assert weight is not None
        stored.finite("weight", weight.scales)
        return weight


class ToNf4(_From16Bits):
    """This gives the values of bitsandbytes with `bnb_4bit_use_double_quant`."""

    bits = 4

    def nbytes(self, stored: StoredModule, dtype: torch.dtype) -> int:
        return Nf4Weight.bytes_for(*self.shape(stored), _NF4_BLOCK)

    def read(self, stored: StoredModule, device: torch.device, dtype: torch.dtype) -> Nf4Weight:
        matrix = stored.tensors["weight"].to(device).to(dtype)
        levels = torch.tensor(_NF4_LEVELS, device=device)
        pieces = [_round(piece, levels, _NF4_BLOCK) for piece in matrix.flatten().split(_PIECE)]
        codes, scales = (torch.cat(same) for same in zip(*pieces, strict=True))
        scales = _round_scales(stored.finite("weight", scales))
        codes = codes.view(matrix.shape)
        return Nf4Weight.from_blocks(codes, scales, _NF4_BLOCK, _NF4_LEVELS, dtype)


SCHEMES = {
    "fp8": Scheme("FP8 by channel, quantised at load", (ToFp8(),), "fp8", at_load=True),
    "nf4": Scheme("NF4, quantised at load", (ToNf4(),), "nf4", at_load=True),
}


def _round(values: Tensor, levels: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Scale each block into -1 to 1. Return each value's nearest level, and the scales."""
    blocks = F.pad(values.float(), (0, -len(values) % block)).view(-1, block)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    # bitsandbytes multiplies by the reciprocal, which can round differently from a division.
    scaled = blocks * scales.clamp(min=1e-38).reciprocal()
    codes = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    return codes.flatten()[: len(values)].to(torch.uint8), scales.flatten()


def _round_scales(scales: Tensor) -> Tensor:
    """Double quantisation rounds each scale's distance from their mean to 8 bits."""
    levels, mean = _levels_of_scales().to(scales.device), scales.mean()
    codes, largest = _round(scales - mean, levels, _SCALES_BLOCK)
    return levels[codes.int()] * largest.repeat_interleave(_SCALES_BLOCK)[: len(codes)] + mean


@cache
def _levels_of_scales() -> Tensor:
    """Return the 256 levels of bitsandbytes' 8-bit type.

    The decade below 1 has 64 even steps, and each of the six below it has half as many as the last.
    """
    decades = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 64 // 2**decade + 1)
        decades.append(10**-decade * ((edges[:-1] + edges[1:]) / 2))
    positive = torch.cat(decades)
    return torch.cat([-positive, positive, torch.tensor([0.0, 1.0])]).sort().values
