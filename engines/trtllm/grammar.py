"""This module checks a grammar first, since in the executor a bad one can fail the whole batch."""

from functools import cached_property, partial

from llguidance import LLParserLimits, LLTokenizer

from engines.grammar import grammar_tokenizer
from engines.matcher import NO_FORCING, CompilerThreads, check_mask, compile_matcher, grammar_hash
from engines.protocol import EngineConfig, Grammar, InvalidRequestError

_CHECKED_TOKENS = 4
"""The limit on an object's optional properties shows only once the object has begun."""
_REMEMBERED = 4096


def for_upstream(grammar: Grammar) -> Grammar:
    """Return the grammar that the workers get.

    A short regex can force gigabytes of text, which llguidance would write out before a mask.
    Nothing can measure that text in the workers, so such a grammar runs without forcing.
    """
    if grammar.kind == "lark" and not grammar.forces_little:
        return Grammar("lark", NO_FORCING + grammar.text)
    return grammar


class GrammarChecker:
    def __init__(self, config: EngineConfig, vocab_size: int) -> None:
        self._config = config
        self._vocab_size = vocab_size
        self._threads = CompilerThreads(8)
        self._passed: set[bytes] = set()

    def is_usable(self) -> bool:
        """Return whether the installed llguidance, which the workers use too, suits the tokenizer.

        Version 0.7, which upstream pins, puts a space before forced text for SentencePiece models.
        This call blocks.
        """
        try:
            return self._tokenizer.decode_bytes(self._tokenizer.tokenize_str('"a"')) == b'"a"'
        except (InvalidRequestError, ValueError):
            return False

    def check(self, grammar: Grammar) -> None:
        """Compile the grammar the way that the workers will. This call blocks."""
        key = grammar_hash(grammar)
        if key in self._passed:
            return
        self._threads.submit(partial(self._try_out, for_upstream(grammar))).result()
        if len(self._passed) >= _REMEMBERED:
            self._passed.clear()
        self._passed.add(key)

    def _try_out(self, grammar: Grammar) -> None:
        # The workers have llguidance's default limits.
        matcher = compile_matcher(self._tokenizer, grammar, limits=LLParserLimits())
        for _ in range(_CHECKED_TOKENS):
            allowed = int.from_bytes(check_mask(matcher), "little")
            if matcher.is_accepting() or not allowed:
                return
            matcher.consume_token((allowed & -allowed).bit_length() - 1)  # This is the lowest id.

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        # The workers use the tokenizer unchanged, so the check must too.
        return grammar_tokenizer(self._config, self._vocab_size, as_saved=True)
