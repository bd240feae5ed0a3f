"""This module counts each model's tokens, waits and refusals over the last minute.

Only served names are counted, and only those used within the minute take any memory.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

BUCKET_SECONDS = 5
BUCKETS = 12


@dataclass(slots=True)
class Usage:
    """This is what one model's requests did in some span of time."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    waits: int = 0
    """This many requests got their first token, or were cancelled while they waited for it."""
    wait_seconds: float = 0.0
    longest_wait: float = 0.0
    refusals: dict[str, int] = field(default_factory=dict)
    """This counts refused requests by reason."""
    errors: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class _Bucket:
    def __init__(self, index: int) -> None:
        self.index = index
        self.tokens = 0
        self.models: defaultdict[str, Usage] = defaultdict(Usage)


class RecentUsage:
    def __init__(self) -> None:
        self._buckets: deque[_Bucket] = deque(maxlen=BUCKETS)

    def add_tokens(self, model: str, *, prompt: int = 0, completion: int = 0) -> None:
        bucket = self._current()
        bucket.tokens += prompt + completion
        usage = bucket.models[model]
        usage.prompt_tokens += prompt
        usage.completion_tokens += completion

    def add_wait(self, model: str, seconds: float) -> None:
        usage = self._current().models[model]
        usage.waits += 1
        usage.wait_seconds += seconds
        usage.longest_wait = max(usage.longest_wait, seconds)

    def add_refusal(self, model: str, reason: str) -> None:
        refusals = self._current().models[model].refusals
        refusals[reason] = refusals.get(reason, 0) + 1

    def add_error(self, model: str) -> None:
        self._current().models[model].errors += 1

    def total_tokens(self) -> int:
        return sum(bucket.tokens for bucket in self._recent())

    def of(self, model: str) -> Usage:
        """Return one model's usage, at a cost that does not depend on the number of models."""
        parts = [bucket.models[model] for bucket in self._recent() if model in bucket.models]
        refusals: Counter[str] = Counter()
        for part in parts:
            refusals.update(part.refusals)
        return Usage(
            prompt_tokens=sum(part.prompt_tokens for part in parts),
            completion_tokens=sum(part.completion_tokens for part in parts),
            waits=sum(part.waits for part in parts),
            wait_seconds=sum(part.wait_seconds for part in parts),
            longest_wait=max((part.longest_wait for part in parts), default=0.0),
            refusals=dict(refusals),
            errors=sum(part.errors for part in parts),
        )

    def by_model(
        self, figure: Callable[[Usage], float], combine: Callable[[float, float], float]
    ) -> dict[str, float]:
        """Return one figure for each model that was used, combined over the minute's buckets."""
        figures: dict[str, float] = {}
        for bucket in self._recent():
            for model, usage in bucket.models.items():
                figures[model] = combine(figures.get(model, 0), figure(usage))
        return figures

    def _current(self) -> _Bucket:
        index = int(time.monotonic() / BUCKET_SECONDS)
        if not self._buckets or self._buckets[-1].index != index:
            self._buckets.append(_Bucket(index))
        return self._buckets[-1]

    def _recent(self) -> list[_Bucket]:
        oldest = int(time.monotonic() / BUCKET_SECONDS) - BUCKETS + 1
        return [bucket for bucket in self._buckets if bucket.index >= oldest]
