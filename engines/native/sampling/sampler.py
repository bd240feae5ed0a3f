"""The sampler in PyTorch. The Triton sampler computes the same noise, and so the same tokens."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x7FEB352D)
"""These are odd, so each round of the hash is a bijection and no two tokens share their noise."""


@dataclass(frozen=True)
class SamplingBatch:
    """How to sample each row of a batch of logits."""

    keys: Tensor  # int64 [rows], from `noise_key`
    settings: Tensor  # float32 [rows, 4]: temperature, top_k, top_p, min_p
    filtered: bool
    """True if any row uses top-k, top-p or min-p."""
    thresholds: Tensor | None = None  # float32 [rows]
    """If given for a filtered batch, it receives the lowest logit that each row's filters keep."""


Sampler = Callable[[Tensor, SamplingBatch], Tensor]
"""Picks a token from each row of float32 logits by Gumbel-max, or -1 if its best is not finite."""


def noise_key(seed: int, position: int) -> int:
    """A row's noise depends on this key alone, and so never on the rest of the batch."""
    digest = blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def sample(logits: Tensor, sampling_batch: SamplingBatch) -> Tensor:
    scores = logits
    if sampling_batch.settings[:, 0].any():
        scores = (
            gumbel(sampling_batch.keys, logits.shape[1])
            .mul_(sampling_batch.settings[:, :1])
            .add_(logits)
        )
    if sampling_batch.filtered:
        rows = zip(logits.cpu().numpy(), sampling_batch.settings.tolist(), strict=True)
        thresholds = logits.new_tensor([threshold(row, *settings) for row, settings in rows])
        scores = scores.masked_fill(logits < thresholds[:, None], -torch.inf)
        if sampling_batch.thresholds is not None:
            sampling_batch.thresholds.copy_(thresholds)
    best, tokens = scores.max(dim=1)
    return tokens.where(best.isfinite(), -1)


def gumbel(keys: Tensor, vocab: int) -> Tensor:
    """Return [rows, vocab] of noise. Each value is a hash of its row's key and its token id."""
    low, high = keys.view(torch.int32).view(-1, 2, 1).unbind(1)
    bits = torch.arange(vocab, dtype=torch.int32, device=keys.device) + low
    for multiplier, salt in zip(MULTIPLIERS, (high, low, torch.zeros_like(low)), strict=True):
        bits ^= (bits >> 16).bitwise_and_(0xFFFF)
        bits.mul_(multiplier).add_(salt)
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)
    # Winners come from the smallest values, which is where floats are densest.
    return uniform.neg_().log1p_().neg_().log_().neg_()


def threshold(
    logits: np.ndarray, temperature: float, top_k: float, top_p: float, min_p: float
) -> float:
    """Return the lowest logit that survives min-p, then top-k, then top-p."""
    if temperature == 0 or (top_k == 0 and top_p == 1 and min_p == 0):
        return -np.inf
    ranked = np.sort(logits)[::-1]
    if not np.isfinite(ranked[0]):
        return -np.inf
    weights = np.exp((ranked - ranked[0]) / np.float32(temperature))
    kept = int(np.count_nonzero(weights >= min_p))
    if 0 < top_k < kept:
        kept = int(np.count_nonzero(ranked >= ranked[int(top_k) - 1]))
    if top_p < 1:
        mass = weights[:kept].cumsum(dtype=np.float64)
        kept = int(mass.searchsorted(top_p * mass[-1])) + 1
    return float(ranked[kept - 1])
