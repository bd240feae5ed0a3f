"""One choice's place in its grammar.

Before each mask, llguidance writes out and tokenizes all the text that the grammar forces next, so
that it can allow only the tokenizer's own spelling. It puts no bound on that text: a schema of 3 kB
can force gigabytes, at any point of the output. So a scout measures each forced text first, and a
choice that meets a long one goes on without forcing. Its output still obeys the grammar. A grammar
that is known to force little needs no scout, which would double its time to compile.
"""

import copy
import time
from functools import cache, partial

from llguidance import LLMatcher, LLTokenizer

from engines.forced_text import forces_only_short_texts
from engines.matcher import byte_tokenizer, check_mask, compile_matcher, failure
from engines.protocol import Grammar, InvalidRequestError

FORCED_BYTES = 1024
"""A scout gives up at a forced text of this length."""
_QUICK_SECONDS = 0.01


class Vocabulary:
    """These are the model's tokenizer, and the scouts' tokenizers of single bytes."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.model = tokenizer
        size = tokenizer.vocab_size
        special = filter(tokenizer.is_special_token, range(size))
        self.special_tokens = {token: tokenizer.decode_bytes([token]) for token in special}
        self.bytes_and_special = byte_tokenizer(self.special_tokens, size)
        # A schema cannot name tokens, and short masks are faster.
        self.bytes_only = byte_tokenizer({}, 0)


class _Scout:
    """The scout follows the output byte by byte, and runs ahead wherever only one byte can come."""

    def __init__(self, vocabulary: Vocabulary, grammar: Grammar) -> None:
        self._vocabulary = vocabulary
        if grammar.kind == "lark":
            tokenizer, self._first_byte = vocabulary.bytes_and_special, vocabulary.model.vocab_size
        else:
            tokenizer, self._first_byte = vocabulary.bytes_only, 0
        self._matcher = compile_matcher(tokenizer, grammar, forcing=False)
        self._ahead = 0
        """The scout has read this many forced bytes that the output does not have yet."""

    def copy(self) -> "_Scout":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def follow(self, token: int) -> bool:
        """Read a token of the output. Return whether the forced text after it is short."""
        if token in self._vocabulary.special_tokens:
            steps = [token]
        else:
            text = self._vocabulary.model.decode_bytes([token])
            steps = [self._first_byte + byte for byte in text]
        unread = steps[self._ahead :]
        self._ahead = max(0, self._ahead - len(steps))
        if not unread:
            return True
        return self._matcher.consume_tokens(unread) and self.run_ahead()

    def run_ahead(self) -> bool:
        """Read the text that is forced next. Return whether it is known to be short."""
        while self._ahead <= FORCED_BYTES:
            mask = self._matcher.compute_bitmask()
            if self._matcher.is_error():
                return False
            # The end of the mask has the bytes, and usually shows a choice by itself.
            if int.from_bytes(mask[self._first_byte // 8 :]).bit_count() > 1:
                return True
            allowed = int.from_bytes(mask, "little")
            if allowed.bit_count() != 1 or self._matcher.is_accepting():
                return True
            self._matcher.consume_token(allowed.bit_length() - 1)
            self._ahead += 1
        return False


class GrammarState:
    """A new state is at the start of its grammar. It is never advanced: each choice has a copy."""

    def __init__(self, vocabulary: Vocabulary, grammar: Grammar) -> None:
        """Compile the grammar, or raise `InvalidRequestError`. This call blocks."""
        self.mask_words = -(-vocabulary.model.vocab_size // 32)
        self._read = 0
        self._error: str | None = None
        began = time.thread_time()
        self.matcher: LLMatcher = compile_matcher(vocabulary.model, grammar)
        self._unforced = cache(partial(compile_matcher, vocabulary.model, grammar, forcing=False))
        self._scout = _Scout(vocabulary, grammar) if _can_force_long_text(grammar) else None
        # Few grammars ever need `_unforced`. It is built now only if that would stall a step.
        if self._scout and time.thread_time() - began > _QUICK_SECONDS:
            self._unforced()
        if self._scout and not self._scout.run_ahead():
            self.matcher, self._scout = self._unforced(), None
        # The first mask is expensive, so compute it off the step loop. Copies share the result.
        check_mask(self.matcher)

    def copy(self) -> "GrammarState":
        """Return a state that shares nothing that grows, so that a cached one keeps its size."""
        twin = copy.copy(self)
        twin.matcher = self.matcher.deep_copy()
        twin._scout = self._scout.copy() if self._scout else None
        return twin

    def catch_up(self, output: list[int]) -> None:
        """Read the tokens of the choice's output that are new since the last call."""
        new, self._read = output[self._read :], len(output)
        if self._scout and not all(map(self._scout.follow, new)):
            try:
                self.matcher, self._scout, new = self._unforced().deep_copy(), None, output
            except InvalidRequestError as error:
                self._error = str(error)
                return
        if new:
            self.matcher.consume_tokens(new)

    @property
    def error(self) -> str | None:
        """Return why the grammar cannot be followed any further, or None if it can."""
        return failure(self.matcher) if self.matcher.is_error() else self._error


def _can_force_long_text(grammar: Grammar) -> bool:
    if grammar.forces_little:
        return False
    return grammar.kind != "json_schema" or not forces_only_short_texts(grammar.text)
