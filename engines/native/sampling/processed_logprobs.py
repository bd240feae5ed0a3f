"""The log-probabilities that tokens are drawn with, for `--logprobs-mode processed_logprobs`."""

from dataclasses import replace

import torch
from torch import Tensor

from engines.native.sampling.logprobs import log_softmax
from engines.native.sampling.sampler import Sampler, SamplingBatch


def sample_with_logprobs(
    sample: Sampler, logits: Tensor, batch: SamplingBatch, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Return every row's token, and for `rows` the distribution that it was drawn from.

    The logits processors have already changed `logits`. The filters are not computed again: the
    sampler reports its own thresholds, so rounding can never leave out the token that it drew.
    """
    thresholds = logits.new_full((len(logits),), -torch.inf)
    tokens = sample(logits, replace(batch, thresholds=thresholds))
    kept, settings = logits[rows], batch.settings[rows]
    temperature, top_k = settings[:, :1], settings[:, 1:2]
    best = kept.amax(dim=1, keepdim=True)
    # The sampler does not filter a greedy row, but top-k of 1 still leaves only the best token.
    lowest = torch.where(top_k == 1, best, thresholds[rows, None])
    kept.masked_fill_(kept < lowest, -torch.inf)
    # With the best logit at 0, a low temperature costs no precision.
    kept.sub_(best)
    # As in vLLM, a greedy row is scored at temperature 1.
    kept.div_(temperature.where(temperature > 0, 1.0))
    return tokens, log_softmax(kept)
