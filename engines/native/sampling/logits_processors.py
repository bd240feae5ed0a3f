"""Logits processors: penalties, logit bias, bad words, `min_tokens`, and masks of allowed tokens.

A batch's changes are gathered on the host and applied together. A batch with none costs nothing.
"""

from array import array
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from engines.native.execution.transfer import as_words, upload
from engines.native.sampling.allowed_tokens import AllowedTokens
from engines.native.sampling.grammar_masks import GrammarMasks
from engines.native.scheduling.sequence import Sequence
from engines.protocol import Sampling


def _adjusts(sampling: Sampling) -> bool:
    penalties = sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty
    return bool(sampling.logit_bias) or penalties != (0, 0, 1)


def needs_processing(sampling: Sampling) -> bool:
    masked = sampling.guide or sampling.allowed_token_ids
    return bool(masked or sampling.bad_words or sampling.min_tokens or _adjusts(sampling))


class _History:
    """What the processors know about one choice. It is updated with each new token."""

    def __init__(self, sequence: Sequence) -> None:
        self.tokens = array("q")
        # Each of `tokens` has two values here: its repetition penalty and its logit's addend.
        self.changes = array("f")
        self._sampling = sampling = sequence.sampling
        self._places: dict[int, int] = {}
        self._generated: set[int] = set()
        self._read = 0
        # This maps all but the last token of a bad word to the tokens that would complete it.
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in sampling.bad_words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = {len(start) for start in self._endings}
        for token, bias in sampling.logit_bias.items():
            self.changes[self._place(token) + 1] = bias
        if sampling.repetition_penalty != 1:
            for token in set(sequence.prompt):
                self.changes[self._place(token)] = sampling.repetition_penalty

    def catch_up(self, output: list[int]) -> None:
        new, self._read, sampling = output[self._read :], len(output), self._sampling
        if not _adjusts(sampling):
            return
        for token in new:
            place = self._place(token)
            presence = 0 if token in self._generated else sampling.presence_penalty
            self._generated.add(token)
            self.changes[place] = sampling.repetition_penalty
            self.changes[place + 1] -= presence + sampling.frequency_penalty

    def banned(self, sequence: Sequence, *, must_end: bool) -> list[int]:
        output, banned = sequence.output, list[int]()
        for length in self._lengths:
            if length <= len(output):
                banned += self._endings.get(tuple(output[len(output) - length :]), ())
        if len(output) < self._sampling.min_tokens and not must_end:
            banned += sequence.seq_group.stop_token_ids
        return banned

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.changes)
            self.tokens.append(token)
            self.changes.extend((1.0, 0.0))
        return self._places[token]


class LogitsProcessors:
    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()
        self._masks = GrammarMasks()
        self._allowed_tokens = AllowedTokens()

    def apply(self, logits: Tensor, sequences: list[Sequence]) -> dict[Sequence, str]:
        """Change `logits` in place. Return the sequences whose grammar failed, with the reason."""
        vocab = logits.shape[1]
        places, changes, banned = array("q"), array("f"), array("q")
        constrained = [
            row
            for row, sequence in enumerate(sequences)
            if sequence.sampling.guide and not sequence.finished
        ]
        masks, errors = self._masks.fill([sequences[row] for row in constrained], vocab)
        restricted: dict[int, Sequence] = {}
        for row, sequence in enumerate(sequences):
            if sequence.finished or not needs_processing(sequence.sampling):
                continue
            if (history := self._histories.get(sequence)) is None:
                history = self._histories[sequence] = _History(sequence)
            history.catch_up(sequence.output)
            places.frombytes((np.array(history.tokens) + row * vocab).tobytes())
            changes += history.changes
            tokens = history.banned(sequence, must_end=self._masks.must_end(sequence))
            banned.extend(token + row * vocab for token in tokens)
            if sequence.sampling.allowed_token_ids:
                restricted[row] = sequence
        if restricted:
            constrained, masks = self._allowed_tokens.restrict(
                constrained, masks, restricted, vocab
            )
        if places or banned or constrained:
            _change(
                logits,
                *upload(logits.device, places, as_words(changes), banned, constrained, masks),
            )
        return errors


def _change(
    logits: Tensor,
    places: Tensor,
    changes: Tensor,
    banned: Tensor,
    constrained: Tensor,
    masks: Tensor,
) -> None:
    flat = logits.view(-1)
    if len(places):
        penalty, addend = changes.view(torch.float32).view(-1, 2).unbind(1)
        values = flat[places]
        penalised = torch.where(values > 0, values / penalty, values * penalty)
        flat[places] = penalised.clamp(-1e30, 1e30) + addend
    if len(banned):
        flat.index_fill_(0, banned, -torch.inf)
    if len(constrained):
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = masks.view(torch.uint8).view(len(constrained), -1, 1) >> shifts & 1
        allowed = bits.flatten(1)[:, : logits.shape[1]].bool()
        logits[constrained] = logits[constrained].where(allowed, -torch.inf)
