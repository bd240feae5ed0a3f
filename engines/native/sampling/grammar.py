"""Structured output: compiles grammars in the background, and caches them."""

import logging
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from adapters.tokens import MAX_ADDED_TOKENS, AddedTokens
from engines.grammar import grammar_tokenizer
from engines.matcher import CompilerThreads, grammar_hash
from engines.native.sampling.grammar_state import GrammarState, Vocabulary
from engines.protocol import EngineConfig, Grammar, InvalidRequestError

log = logging.getLogger("loraplex")

CACHED_GRAMMARS = 256
CACHED_SECONDS = 1.0
"""llguidance does not report a matcher's size, so the CPU time that built it stands for that.

A second builds some tens of megabytes.
"""
CACHED_VOCABULARIES = 8
"""Each tokenizer with added tokens needs a vocabulary of its own, as large as the model's."""
BUILDING_SHARE = 0.2
"""Steps wait while such a vocabulary is built, so that gets at most this share of the time."""
_LARGE_TEXT = 16 * 2**10


@dataclass(slots=True)
class _Compiled:
    result: GrammarState | str
    """A string is the reason for a refusal."""
    seconds: float
    vocabulary: Vocabulary | None = None
    """This is None if the tokenizer could not be read."""


@dataclass(slots=True)
class _Compilation:
    """One grammar's compilation, which all the requests that wait for it share."""

    task: Future[None]
    waiters: set[Future[GrammarState]] = field(default_factory=set)


class GrammarCompiler:
    """A grammar can overflow llguidance's stack, so the front end tries each in its sandbox."""

    def __init__(self, config: EngineConfig, vocab: int) -> None:
        self._config = config
        self._vocab = vocab
        # Large grammars are the slow ones. With their own threads, they never hold the others.
        self._small_threads, self._large_threads = CompilerThreads(8), CompilerThreads(2)
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        self._own_vocabularies: OrderedDict[AddedTokens, Vocabulary] = OrderedDict()
        self._own_vocabulary_lock = threading.Lock()
        self._own_vocabulary_thread = CompilerThreads(1)
        self._next_build = 0.0
        self._lock = threading.RLock()
        self._compilations: dict[bytes, _Compilation] = {}
        self._cache: OrderedDict[bytes, _Compiled] = OrderedDict()

    def __call__(self, grammar: Grammar) -> Future[GrammarState]:
        """Return a future of the caller's own, so that cancelling it affects no other request."""
        key, waiter = grammar_hash(grammar), Future[GrammarState]()
        with self._lock:
            if compiled := self._cache.get(key):
                self._cache.move_to_end(key)
                if grammar.added_tokens:
                    self._recall_vocabulary(grammar.added_tokens)
                _answer(waiter, compiled)
                return waiter
            if key not in self._compilations:
                large = len(grammar.text) > _LARGE_TEXT
                threads = self._large_threads if large else self._small_threads
                if grammar.added_tokens and grammar.added_tokens not in self._own_vocabularies:
                    threads = self._own_vocabulary_thread
                task = threads.submit(partial(self._compile_and_answer, key, grammar))
                self._compilations[key] = _Compilation(task)
            self._compilations[key].waiters.add(waiter)
        waiter.add_done_callback(partial(self._forget, key))
        return waiter

    def prepare(self) -> Future[None]:
        """Start building the vocabulary. That holds the GIL for long, so do it before any step."""

        def build() -> None:
            # A request with a grammar tries again, and gets the reason.
            with suppress(InvalidRequestError):
                self._load_vocabulary()

        return self._large_threads.submit(build)

    def _load_vocabulary(self) -> Vocabulary:
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(grammar_tokenizer(self._config, self._vocab))
            return self._vocabulary

    def _load_own_vocabulary(self, added: AddedTokens) -> Vocabulary:
        """Return the vocabulary with an adapter's tokens. Only one is built at a time."""
        if vocabulary := self._recall_vocabulary(added):
            return vocabulary
        with self._own_vocabulary_lock:
            if vocabulary := self._recall_vocabulary(added):
                return vocabulary
            time.sleep(max(0.0, self._next_build - time.monotonic()))
            began, size = time.monotonic(), self._vocab + MAX_ADDED_TOKENS
            try:
                vocabulary = Vocabulary(grammar_tokenizer(self._config, size, added=added.tokens))
            finally:
                self._next_build = began + (time.monotonic() - began) / BUILDING_SHARE
            with self._lock:
                self._own_vocabularies[added] = vocabulary
                if len(self._own_vocabularies) > CACHED_VOCABULARIES:
                    _, evicted = self._own_vocabularies.popitem(last=False)
                    # A cached grammar would keep its vocabulary in memory.
                    for key in [k for k, one in self._cache.items() if one.vocabulary is evicted]:
                        del self._cache[key]
            return vocabulary

    def _recall_vocabulary(self, added: AddedTokens) -> Vocabulary | None:
        with self._lock:
            if vocabulary := self._own_vocabularies.get(added):
                self._own_vocabularies.move_to_end(added)
            return vocabulary

    def _forget(self, key: bytes, waiter: Future[GrammarState]) -> None:
        """Drop a waiter. A compilation that nobody waits for does not start."""
        with self._lock:
            if compilation := self._compilations.get(key):
                compilation.waiters.discard(waiter)
                if not compilation.waiters and compilation.task.cancel():
                    del self._compilations[key]

    def _compile_and_answer(self, key: bytes, grammar: Grammar) -> None:
        compiled = self._compile(grammar)
        with self._lock:
            waiters = self._compilations.pop(key).waiters
            # A failure to read the tokenizer is not the grammar's fault, and may pass.
            kept = (self._vocabulary, *self._own_vocabularies.values())
            if compiled.vocabulary and compiled.vocabulary in kept:
                self._remember(key, compiled)
        for waiter in waiters:
            _answer(waiter, compiled)

    def _compile(self, grammar: Grammar) -> _Compiled:
        added, vocabulary = grammar.added_tokens, None
        try:
            vocabulary = self._load_own_vocabulary(added) if added else self._load_vocabulary()
            began = time.thread_time()
            result = GrammarState(vocabulary, grammar)
        except InvalidRequestError as error:
            return _Compiled(str(error), 0, vocabulary)
        except BaseException as error:  # A panic in llguidance's Rust is not even an `Exception`.
            log.exception("A grammar failed to compile")
            return _Compiled(f"The output cannot be constrained: {str(error)[:500]}", 0, vocabulary)
        return _Compiled(result, time.thread_time() - began, vocabulary)

    def _remember(self, key: bytes, compiled: _Compiled) -> None:
        """Cache a result, and evict the least recently used ones that no longer fit."""
        self._cache[key] = compiled
        seconds = sum(entry.seconds for entry in self._cache.values())
        # One grammar may exceed the budget, so that the slowest ones are cached too.
        allowed = CACHED_SECONDS + max(entry.seconds for entry in self._cache.values())
        while len(self._cache) > CACHED_GRAMMARS or seconds > allowed:
            seconds -= self._cache.popitem(last=False)[1].seconds


def _answer(waiter: Future[GrammarState], compiled: _Compiled) -> None:
    if not waiter.set_running_or_notify_cancel():
        return
    if isinstance(compiled.result, str):
        waiter.set_exception(InvalidRequestError(compiled.result))
    else:
        waiter.set_result(compiled.result)
