"""The sampler as Triton kernels."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.native.backends.cuda.kernels import sampling
from engines.native.sampling.sampler import SamplingBatch

_DRAW_BLOCK = 2048


class CudaSampler:
    def __init__(self) -> None:
        self._counters = torch.zeros(0)

    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        (rows, vocab), blocks = logits.shape, cdiv(logits.shape[1], _DRAW_BLOCK)
        thresholds = logits.new_empty(rows) if batch.thresholds is None else batch.thresholds
        if batch.filtered:
            block = min(8192, next_power_of_2(vocab))
            sampling.find_thresholds[rows,](
                thresholds, logits, batch.settings, vocab, block, num_warps=16
            )
        if len(self._counters) < rows:
            self._counters = logits.new_zeros(2 * rows, dtype=torch.int32)
        tokens, scores = batch.keys.new_empty(rows), logits.new_empty(rows, next_power_of_2(blocks))
        sampling.draw[blocks, rows](
            tokens, logits, batch.keys, batch.settings, thresholds, scores,
            torch.empty_like(scores, dtype=torch.int32), self._counters, int(batch.filtered),
            VOCAB=vocab, BLOCK=_DRAW_BLOCK, BLOCKS=scores.shape[1],
        )  # fmt: skip
        return tokens
