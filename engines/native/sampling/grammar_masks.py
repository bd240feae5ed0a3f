"""Grammar masks for a whole batch, filled by llguidance's threads.

llguidance limits the work of one mask to some tens of milliseconds. A request that needs that much
for token after token would slow every step, so it is ended.
"""

import os
import time
from array import array
from functools import cached_property
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from engines.matcher import STACK_BYTES
from engines.native.sampling.grammar_state import GrammarState
from engines.native.scheduling.sequence import Sequence, SequenceGroup

REQUEST_SECONDS = 0.020
CHOICE_SECONDS = 0.005
"""In one step, a request's masks may take `REQUEST_SECONDS` of CPU, and this for each choice."""
EXCESS_SECONDS = 1.0
"""A request is ended when its masks have taken this much more than that."""
TOO_SLOW = (
    "The schema or grammar cannot be followed: finding the tokens that it allows takes over "
    f"{REQUEST_SECONDS * 1000:.0f} ms for each token. Simplify its patterns and alternatives."
)

_TIMED_ROWS = 4


class GrammarMasks:
    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Sequence, GrammarState] = WeakKeyDictionary()
        self._excess: WeakKeyDictionary[SequenceGroup, float] = WeakKeyDictionary()
        """The time that each request's masks took beyond their allowance. A pause keeps it."""
        self._was_slow = False
        self._turn = 0
        # Rust reads the size of its threads' stacks from here, when it starts the first of them.
        os.environ["RUST_MIN_STACK"] = str(STACK_BYTES)

    def fill(
        self, sequences: list[Sequence], vocab: int
    ) -> "tuple[array[int], dict[Sequence, str]]":
        """Return the masks, and the sequences whose grammar failed, with the reason.

        A mask has a bit for each token, in whole 64-bit words.
        """
        if not sequences:
            return array("q"), {}
        # A tokenizer with an adapter's tokens has longer masks than the model's own.
        lengths = [_start_of(sequence).mask_words for sequence in sequences]
        masks = {words: np.zeros((len(sequences), words), np.int32) for words in set(lengths)}
        together: dict[int, list[tuple[LLMatcher, int]]] = {}
        timed, states = self._rows_to_time(len(sequences)), {}
        for row, sequence in enumerate(sequences):
            excess = self._excess.get(sequence.seq_group, 0.0)
            if excess > EXCESS_SECONDS:
                continue
            began = time.thread_time()
            state = states[row] = self._advance(sequence)
            if excess or row in timed:
                fill_next_token_bitmask(state.matcher, masks[lengths[row]], row)
            else:
                together.setdefault(lengths[row], []).append((state.matcher, row))
            self._charge(sequence.seq_group, time.thread_time() - began)
        began = time.perf_counter()
        for words, matchers in together.items():
            fill_next_token_bitmask_par(self._executor, matchers, masks[words])
        self._was_slow = time.perf_counter() - began > REQUEST_SECONDS

        size = -(-vocab // 64) * 8
        bits = np.zeros((len(sequences), size), np.uint8)
        for words, filled in masks.items():
            bits[:, : 4 * words] |= filled.view(np.uint8)[:, :size]
        errors = {}
        for row, sequence in enumerate(sequences):
            if self._excess.get(sequence.seq_group, 0.0) > EXCESS_SECONDS:
                errors[sequence] = TOO_SLOW
            elif error := states[row].error:
                errors[sequence] = error
            elif states[row].matcher.is_accepting():
                # Every stop token may end a complete text.
                for token in sequence.seq_group.stop_token_ids:
                    bits[row, token // 8] |= 1 << token % 8
        return array("q", bits.tobytes()), errors

    def must_end(self, sequence: Sequence) -> bool:
        """Return whether the sequence has a grammar that allows no more text."""
        state = self._states.get(sequence)
        return state is not None and state.matcher.is_stopped()

    def _advance(self, sequence: Sequence) -> GrammarState:
        if sequence not in self._states:
            self._states[sequence] = _start_of(sequence).copy()
        state = self._states[sequence]
        state.catch_up(sequence.output)
        return state

    def _rows_to_time(self, rows: int) -> set[int]:
        """Return a few rows in turn after a slow fill, which does not say whose mask was slow."""
        if not self._was_slow:
            return set()
        self._turn += _TIMED_ROWS
        return {(self._turn + offset) % rows for offset in range(_TIMED_ROWS)}

    def _charge(self, seq_group: SequenceGroup, seconds: float) -> None:
        allowance = CHOICE_SECONDS + REQUEST_SECONDS / max(1, len(seq_group.live))
        excess = self._excess.pop(seq_group, 0.0) + seconds - allowance
        if excess > 0:
            self._excess[seq_group] = excess

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()


def _start_of(sequence: Sequence) -> GrammarState:
    return cast(GrammarState, sequence.seq_group.grammar)
