"""Scores prompts with their adapters' classifier heads."""

from torch import Tensor

from adapters.adapter import CLASSIFIER
from engines.native.execution.transfer import download
from engines.native.scheduling.sequence import Sequence


def classify(last_hidden: Tensor, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
    """Return each sequence's logits, whose copy to the host may not have finished.

    `last_hidden` has a row for each sampled sequence of the batch. Each gets a product of its own,
    so that its logits do not depend on the others.
    """
    logits = {}
    for sequence in sequences:
        adapter = sequence.seq_group.adapter
        assert adapter
        weight = adapter.placed.update(CLASSIFIER).weight
        logits[sequence] = download(weight.float() @ last_hidden[sequence.sample_row].float())
    return logits
