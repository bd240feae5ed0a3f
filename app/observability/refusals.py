"""This module remembers the latest responses that turned a request away or failed it."""

import time
from collections import Counter

WINDOW_SECONDS = 60
MESSAGE_CHARACTERS = 400


class RecentRefusals:
    """These are the refusals of one kind, in the minute that ends with the latest of them."""

    def __init__(self) -> None:
        self.last_at = 0.0
        """This is the `time.monotonic` of the latest refusal."""
        self.message = ""
        """This is what the latest refusal told its client."""
        self._by_second: Counter[int] = Counter()

    @property
    def count(self) -> int:
        return self._by_second.total()

    def add(self, message: str) -> None:
        self.last_at, self.message = time.monotonic(), message[:MESSAGE_CHARACTERS]
        now = int(self.last_at)
        if now not in self._by_second:
            for second in [s for s in self._by_second if s <= now - WINDOW_SECONDS]:
                del self._by_second[second]
        self._by_second[now] += 1
