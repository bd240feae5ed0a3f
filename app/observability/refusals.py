"""This module remembers the latest responses that turned a request away or failed it."""

import time
from collections import Counter

from app.observability.usage import BUCKET_SECONDS, BUCKETS

MESSAGE_CHARACTERS = 400


class RecentRefusals:
    """These are the refusals of one kind, in the minute that ends with the latest of them."""

    def __init__(self) -> None:
        self.last_at = 0.0
        """This is the `time.monotonic` of the latest refusal."""
        self.message = ""
        """This is what the latest refusal told its client."""
        # These are the buckets of the figures for each model, so that the two counts agree.
        self._by_bucket: Counter[int] = Counter()

    @property
    def count(self) -> int:
        return self._by_bucket.total()

    def add(self, message: str) -> None:
        self.last_at, self.message = time.monotonic(), message[:MESSAGE_CHARACTERS]
        index = int(self.last_at / BUCKET_SECONDS)
        self._by_bucket[index] += 1
        for old in [i for i in self._by_bucket if i <= index - BUCKETS]:
            del self._by_bucket[old]
