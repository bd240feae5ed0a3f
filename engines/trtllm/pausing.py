"""This module says what the queues need to know about work that they may pause.

A pause is *urgent* if it makes room for a request that has had no token yet. Otherwise it only
lets paused work have another turn.
"""

import math
from typing import Protocol

NEVER = math.inf
"""This is the cost of work that cannot be paused just now."""
REVIEW_SECONDS = 0.1
"""While anyone waits, a queue looks this often for work to pause."""


class Pausable(Protocol):
    def pause_cost(self, *, urgent: bool) -> float:
        """Return what a pause would lose. The work with the lowest cost is paused first."""

    def pause(self, *, urgent: bool) -> None:
        """Stop as soon as that is possible. This may be called repeatedly."""


class Brief:
    """This stands for work that ends within a step or two, and so is never paused."""

    def pause_cost(self, *, urgent: bool) -> float:
        return NEVER

    def pause(self, *, urgent: bool) -> None:
        pass
