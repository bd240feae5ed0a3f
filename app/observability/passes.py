"""This module remembers the latest forward passes, and the limits that held requests out of them.

Its window ends at the latest pass and not at the present, so its figures outlast a burst.
"""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice

from app.observability.remedies import BINDING
from engines.protocol import StepStats

WINDOW_SECONDS = 5
STEPS_KEPT = 1024


@dataclass(slots=True)
class PassTotals:
    """These are sums over some passes."""

    passes: int = 0
    requests: float = 0.0
    sequences: int = 0
    adapters: int | None = None
    """This is None if the engine does not say whose requests a pass held."""
    tokens: int = 0
    seconds: float = 0.0
    blocked: Counter[str] = field(default_factory=Counter)

    def add(self, other: "PassTotals") -> None:
        self.passes += other.passes
        self.requests += other.requests
        self.sequences += other.sequences
        self.tokens += other.tokens
        self.seconds += other.seconds
        if other.adapters is not None:
            self.adapters = (self.adapters or 0) + other.adapters
        self.blocked.update(other.blocked)

    def add_step(self, step: StepStats) -> None:
        self.passes += 1
        self.requests += step.requests
        self.sequences += step.sequences
        self.tokens += step.tokens
        self.seconds += step.seconds
        if step.adapters is not None:
            self.adapters = (self.adapters or 0) + count_adapters(step.adapters)
        for limit in step.blocked:
            self.blocked[limit] += 1


@dataclass(frozen=True)
class Hold:
    """A limit kept some request out of `blocked` of the `passes` in the window that ended `at`."""

    blocked: int
    passes: int
    at: float


class RecentPasses:
    """All times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self.count = 0
        self.requests = 0.0
        """This is the sum over all passes since start-up."""
        self.last_at: float | None = None
        self._steps: deque[tuple[float, StepStats]] = deque(maxlen=STEPS_KEPT)
        # A fast engine runs more passes in a window than are kept, so each second has its sums.
        self._seconds: deque[tuple[int, PassTotals]] = deque(maxlen=WINDOW_SECONDS)
        self._holds: dict[str, Hold] = {}

    def add(self, step: StepStats) -> None:
        now = time.monotonic()
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._holds = self.holds()
            self._seconds.append((int(now), PassTotals()))
        self._seconds[-1][1].add_step(step)
        self._steps.append((now, step))
        self.count += 1
        self.requests += step.requests
        self.last_at = now

    def after(self, seen: int) -> list[tuple[float, StepStats]]:
        """Return the kept passes that follow the first `seen`, each with the time of its report."""
        # A reader that has seen more passes than there are has outlived a restart.
        fresh = self.count - seen if seen <= self.count else self.count
        return list(islice(self._steps, max(0, len(self._steps) - fresh), None))

    def latest(self) -> PassTotals:
        """Return the sums over the window that ends with the latest pass."""
        return self._window(self.last_at or 0.0)

    def tokens_per_second(self) -> float:
        """Return the rate over the window that ends now."""
        now = time.monotonic()
        totals = self._window(now)
        # One pass can take longer than the whole window.
        return totals.tokens / max(WINDOW_SECONDS - 1 + now % 1, totals.seconds)

    def holds(self) -> dict[str, Hold]:
        """Return, for each limit, the last window in which it held requests back."""
        holds = dict(self._holds)
        if self.last_at is not None:
            totals = self.latest()
            for limit in self._seconds[-1][1].blocked:
                if totals.blocked[limit] >= BINDING * totals.passes:
                    holds[limit] = Hold(totals.blocked[limit], totals.passes, self.last_at)
        return holds

    def _window(self, end: float) -> PassTotals:
        totals = PassTotals()
        for second, part in self._seconds:
            if second > int(end) - WINDOW_SECONDS:
                totals.add(part)
        return totals


def count_adapters(requests_by_adapter: dict[str, int]) -> int:
    """Return how many adapters a pass held. The empty name stands for the base model."""
    if "" in requests_by_adapter:
        return len(requests_by_adapter) - 1
    return len(requests_by_adapter)
