"""This module turns the executor's iteration stats into `StepStats`.

The executor counts sequences, and reports them late. So requests are estimated from those that
were in flight during this poll and the one before.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from engines.protocol import Limit, StepStats
from engines.trtllm.executor import Record, sequences_in


@dataclass
class _Window:
    choices: dict[object, int] = field(default_factory=dict)
    """This holds the number of choices of each request that was in flight during the window."""
    peak: int = 0
    """At most this many requests were in flight at once."""
    since: float = math.inf
    """None of them began before this time."""


class Meter:
    def __init__(self, max_sequences: int, max_tokens: int, *, overlap: bool = False) -> None:
        """`overlap` says whether upstream runs its overlap scheduler."""
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._overlap = overlap
        self._busy_since = -math.inf
        self._live: dict[object, int] = {}
        self._previous, self._current = _Window(), _Window()
        self._starved = False
        self._kv_usage = 0.0
        self._paused = 0

    @property
    def kv_usage(self) -> float:
        # An idle executor sends no stats, so the last figure would be stale.
        return self._kv_usage if self._live else 0.0

    @contextmanager
    def in_flight(self, choices: int) -> Iterator[None]:
        key = object()
        self._live[key] = self._current.choices[key] = choices
        self._current.peak = max(self._current.peak, len(self._live))
        self._current.since = min(self._current.since, time.monotonic())
        try:
            yield
        finally:
            del self._live[key]

    def count_pause(self) -> None:
        """Count a paused sequence in the next step that is reported."""
        self._paused += 1

    def steps(self, records: list[Record], held_by: tuple[Limit, ...]) -> list[StepStats]:
        """Convert one poll's records. `held_by` lists what keeps requests from being submitted."""
        choices = self._previous.choices | self._current.choices
        peak = max(self._previous.peak, self._current.peak)
        if choices:
            self._busy_since = min(self._previous.since, self._current.since)
        self._previous, self._current = self._current, _Window()
        if self._live:
            self._current = _Window(dict(self._live), len(self._live), self._previous.since)
        total = sum(choices.values()) or 1
        steps = []
        for record in records:
            if (kv := record.get("kvCacheStats")) and kv["maxNumBlocks"]:
                self._kv_usage = kv["usedNumBlocks"] / kv["maxNumBlocks"]
            if sequences := sequences_in(record):
                batch = record["inflightBatchingStats"]
                tokens = batch["numCtxTokens"] + batch["numGenRequests"]
                paused, self._paused = self._paused, 0
                steps.append(
                    StepStats(
                        requests=max(1, min(peak, sequences * len(choices) / total)),
                        sequences=sequences,
                        tokens=tokens,
                        seconds=self._seconds(record),
                        blocked=tuple(dict.fromkeys((*self._limit(record, sequences), *held_by))),
                        preempted=paused,
                    )
                )
        return steps

    def _seconds(self, record: Record) -> float:
        # Only 1.3 reports the time of one loop. With overlap, a batch's latency spans two.
        milliseconds: float | None = record.get("hostStepTimeMS")
        if milliseconds is None:
            milliseconds = record["iterLatencyMS"] / (2 if self._overlap else 1)
        # Both figures include the time for which an idle executor waited for a request.
        return min(milliseconds / 1000, time.monotonic() - self._busy_since)

    def _limit(self, record: Record, sequences: int) -> tuple[Limit, ...]:
        batch = record["inflightBatchingStats"]
        left_out = record["numActiveRequests"] + record["numQueuedRequests"] > sequences
        # A request that has just arrived always misses one step, so only two steps in a row show
        # that the KV cache is full.
        was_starved, self._starved = self._starved, left_out and not batch["numContextRequests"]
        if not left_out:
            return ()
        if sequences >= self._max_sequences:
            return ("sequences",)
        if batch["numPausedRequests"] or (was_starved and self._starved):
            return ("kv_cache",)
        # Chunks are cut at block boundaries, so a full step can fall short of the budget.
        tokens = batch["numCtxTokens"] + batch["numGenRequests"]
        return ("tokens",) if 2 * tokens > self._max_tokens else ()


def kv_tokens(records: list[Record]) -> int | None:
    """Return the size that the executor gave its KV cache, in tokens."""
    for record in records:
        if kv := record.get("kvCacheStats"):
            return int(kv["maxNumBlocks"] * kv["tokensPerBlock"]) or None
    return None
