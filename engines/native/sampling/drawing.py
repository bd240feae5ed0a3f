"""Takes rows of logits through the logits processors and the sampler, to tokens and scores."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.native.execution.transfer import upload
from engines.native.sampling.logits_processors import LogitsProcessors
from engines.native.sampling.logprobs import PendingListedLogprobs, PendingLogprobs, log_softmax
from engines.native.sampling.processed_logprobs import sample_with_logprobs
from engines.native.sampling.sampler import Sampler, SamplingBatch
from engines.native.scheduling.sequence import Sequence
from engines.protocol import Logprobs, Sampling


@dataclass(frozen=True)
class Draw:
    tokens: Tensor  # int64 [rows], on the device
    errors: dict[Sequence, str]
    """These sequences' grammars have failed, for these reasons."""
    read_logprobs: Callable[[], dict[Sequence, Logprobs]] = dict
    """Call this once the device has finished the step."""


class Drawer:
    """A drawer keeps the logits processors' state, so a sequence must always use the same one."""

    def __init__(self, sample: Sampler, unknown: Tensor, processed_logprobs: bool) -> None:
        """`unknown` lists ids without a token, which are never sampled and never alternatives."""
        self._sample = sample
        self._unknown = unknown
        self._processed_logprobs = processed_logprobs
        self._logits_processors = LogitsProcessors()

    def draw(
        self,
        logits: Tensor,
        sequences: list[Sequence],
        batch: SamplingBatch,
        unknown_masks: Tensor | None = None,
    ) -> Draw:
        """This overwrites `logits`. `unknown_masks` marks further unknown ids, row by row."""
        scored = [row for row, s in enumerate(sequences) if s.sampling.logprobs is not None]
        if scored:
            (rows,) = upload(logits.device, scored)
            if not self._processed_logprobs:
                logprobs = log_softmax(logits[rows])
        errors = self._logits_processors.apply(logits, sequences)
        if len(self._unknown):
            logits.index_fill_(1, self._unknown, -torch.inf)
        if unknown_masks is not None:
            logits.masked_fill_(unknown_masks, -torch.inf)
        if scored and self._processed_logprobs:
            tokens, logprobs = sample_with_logprobs(self._sample, logits, batch, rows)
        else:
            tokens = self._sample(logits, batch)
        if not scored:
            return Draw(tokens, errors)

        alternatives, listed = _alternatives([sequences[row].sampling for row in scored])
        pending_listed = PendingListedLogprobs.take(logprobs, listed) if listed else None
        if unknown_masks is not None:
            logprobs.masked_fill_(unknown_masks[rows], -torch.inf)
        pending = PendingLogprobs.take(logprobs, tokens[rows], max(alternatives), self._unknown)

        def read_logprobs() -> dict[Sequence, Logprobs]:
            entries = pending.read(alternatives)
            if pending_listed:
                pending_listed.add_to(entries)
            return {sequences[row]: entry for row, entry in zip(scored, entries, strict=True)}

        return Draw(tokens, errors, read_logprobs)


def _alternatives(scored: list[Sampling]) -> tuple[list[int], dict[int, tuple[int, ...]]]:
    """Return how many of the likeliest tokens each row reports, and what some list instead."""
    counts = [0 if how.logprob_token_ids else how.logprobs or 0 for how in scored]
    listed = {row: how.logprob_token_ids for row, how in enumerate(scored) if how.logprob_token_ids}
    return counts, listed
