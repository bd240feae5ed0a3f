"""This module compiles grammars into llguidance's matchers, for both engines and the sandbox."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engines.protocol import Grammar, InvalidRequestError

T = TypeVar("T")

STACK_BYTES = 64 * 2**20
"""llguidance recurses, so its threads get far more stack than the sandbox's check had."""
LIMITS = LLParserLimits(max_items_in_row=10_000)
"""An object takes four items for each optional property, and the default allows 2,000 items."""
NO_FORCING = '%llguidance {"no_forcing": true}\n'
"""After this line, llguidance does not write out the text that a Lark grammar forces."""

_STACK_SIZE_LOCK = threading.Lock()


def grammar_hash(grammar: Grammar) -> bytes:
    tokens = msgspec.json.encode(grammar.added_tokens)
    text = f"{grammar.kind}:{grammar.text}".encode(errors="surrogatepass")
    return hashlib.sha256(tokens + text).digest()


def compile_matcher(
    tokenizer: LLTokenizer,
    grammar: Grammar,
    *,
    limits: LLParserLimits = LIMITS,
    forcing: bool = True,
) -> LLMatcher:
    """Return a matcher that has no mask yet, or raise `InvalidRequestError`. This call blocks.

    Where a grammar leaves no choice of text, a matcher with `forcing` allows only the tokens that
    the tokenizer would make of that text. One without it allows every spelling.
    """
    try:
        if not forcing:
            lark = grammar.text if grammar.kind == "lark" else f"start: %json {grammar.text}"
            source = LLMatcher.grammar_from_lark(NO_FORCING + lark)
        elif grammar.kind == "lark":
            source = LLMatcher.grammar_from_lark(grammar.text)
        else:
            source = LLMatcher.grammar_from_json_schema(grammar.text)
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
    except ValueError as error:
        raise InvalidRequestError(f"The schema or grammar cannot be compiled: {error}") from error
    if matcher.is_error():
        raise InvalidRequestError(f"The schema or grammar cannot be compiled: {_reason(matcher)}")
    return matcher


def check_mask(matcher: LLMatcher) -> bytes:
    """Return the matcher's next mask, or raise `InvalidRequestError` if it has failed."""
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise InvalidRequestError(failure(matcher))
    return mask


def failure(matcher: LLMatcher) -> str:
    """Return what a client is told about a matcher that has failed."""
    return f"The schema or grammar cannot be followed: {_reason(matcher)}"


def _reason(matcher: LLMatcher) -> str:
    reason = matcher.get_error().partition("<state>")[0].strip()[:500]
    # For these two limits, llguidance's advice is about hand-written grammars.
    if "Current row has" in reason or "Too many items" in reason:
        return (
            "it leaves too many alternatives open at one point, as an object with very many "
            "optional properties does. Make some required, or group them in nested objects."
        )
    if reason == "NoExtensionBias":
        return "no text can complete it. Remove the parts that match nothing."
    return reason


class _ByteVocabulary:
    """This is what `TokenizerWrapper` needs to know of the tokenizer of `byte_tokenizer`."""

    def __init__(self, special_tokens: Mapping[int, bytes], first_byte: int) -> None:
        self._first_byte = first_byte
        self.tokens = [special_tokens.get(token, b"") for token in range(first_byte)]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self.bos_token_id = None
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"<end of text>")
        self.special_token_ids = [*special_tokens, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def byte_tokenizer(special_tokens: Mapping[int, bytes], first_byte: int) -> LLTokenizer:
    """Return a tokenizer with one token for each byte, which needs little memory.

    The bytes' ids start at `first_byte`. The ids below it are the model's, so that a grammar can
    name them, but only `special_tokens` have a text.
    """
    return LLTokenizer(TokenizerWrapper(_ByteVocabulary(special_tokens, first_byte)), slices=[])


class CompilerThreads:
    """These threads have the stack that compiling needs. They start when they are first needed."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "grammar-compiler")

    def submit(self, work: Callable[[], T]) -> Future[T]:
        # Python has only one setting for the stacks of all new threads.
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(STACK_BYTES)
            try:
                return self._pool.submit(work)
            finally:
                threading.stack_size(usual)
