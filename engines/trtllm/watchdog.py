"""This module measures how long the executor has had work and made no progress on it.

Progress is a new token, the end of a sequence, or a part of a prompt that was still to be
prefilled. Empty responses and stats of steps that achieve nothing are only signs of life.
"""

import time
from dataclasses import dataclass

_SUSPICIOUS_SECONDS = 1.0
"""If all work is cancelled after a silence this long, the silence counts for the next work too."""


@dataclass(eq=False)
class Watched:
    prompt_tokens: int
    tokens: int = 0


class Watchdog:
    def __init__(self) -> None:
        self._watched: set[Watched] = set()
        self._progress = self._silent_since = time.monotonic()
        self._carried = 0.0
        self._prefilled = 0

    @property
    def since_progress(self) -> float:
        return time.monotonic() - self._progress

    @property
    def stalled_for(self) -> float:
        """Return the seconds without progress in which the executor had work."""
        return time.monotonic() - self._silent_since if self._watched else 0.0

    def watch(self, prompt_tokens: int) -> Watched:
        if not self._watched:
            self._silent_since = time.monotonic() - self._carried
        watched = Watched(prompt_tokens)
        self._watched.add(watched)
        return watched

    def forget(self, watched: Watched) -> None:
        # Clients that give up one after another would otherwise hide a stall for ever.
        self._carried = self.stalled_for if self.stalled_for >= _SUSPICIOUS_SECONDS else 0.0
        self._watched.remove(watched)

    def on_response(self, watched: Watched, tokens: int, finished: bool) -> None:
        """`tokens` counts all that the sequence has generated."""
        if tokens > watched.tokens or finished:
            watched.tokens = tokens
            self.on_progress()

    def on_prefill(self, tokens: int) -> None:
        """Count prompt tokens that the stats report, since chunked prefill sends no response."""
        if tokens and self._prefilled < sum(w.prompt_tokens for w in self._watched if not w.tokens):
            prefilled = self._prefilled + tokens
            self.on_progress()
            self._prefilled = prefilled

    def on_progress(self) -> None:
        self._progress = self._silent_since = time.monotonic()
        self._carried, self._prefilled = 0.0, 0
