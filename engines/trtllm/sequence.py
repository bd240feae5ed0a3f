"""This module follows one choice through its turns in the executor.

A turn is one upstream request. It lasts until its stretch ends, or until it is aborted, since
upstream cannot pause. The turn after a pause begins in one of two ways:

- It *continues*, with the output so far added to its prompt. That is exact for a greedy choice.
- It *replays* its stretch, and the tokens that were sent already are checked and skipped. A sampled
  choice needs that, because upstream's random numbers restart with each request. So does a grammar,
  because upstream cannot begin in the middle of one.
"""

import logging
import random
import time
from dataclasses import dataclass
from typing import Any

from engines.protocol import EngineError
from engines.trtllm.pausing import NEVER
from engines.trtllm.places import TURN
from engines.trtllm.relay import Output
from engines.trtllm.stretches import Stretches

log = logging.getLogger("loraplex")

REPLAY_TRIES = 3
"""A replay is given up when this many in a row have not caught up."""
_LAST_RESORT = 1e12
"""This is the cost of a pause that puts a seed's tokens or a whole request at risk."""


@dataclass
class _Turn:
    started: float
    resumed: int
    """The choice had this many tokens when the turn began."""
    replays: int
    """Upstream must draw this many of them again."""
    checked: int = 0
    differs: bool = False
    pause_asked: bool = False
    urgent: bool = False


class Sequence:
    def __init__(
        self,
        prompt: list[int],
        params: dict[str, Any],
        seed: int,
        stretches: Stretches,
        *,
        seeded: bool,
    ) -> None:
        """`seeded` says whether upstream honours seeds."""
        self.prompt = prompt
        self.tokens: list[int] = []
        """These are the tokens that have been sent."""
        self.max_tokens = stretches.max_tokens
        self.stretch = stretches.at(0)
        """The present turn, or else the next one, generates these positions of the output."""
        self._stretches = stretches
        self._params = params
        self._seed = seed % 2**63  # Upstream takes no negative seed.
        greedy = params["top_k"] == 1
        self._can_replay = greedy or seeded
        self._follows_seed = seeded and not greedy
        self._failed_replays = 0
        self._turn: _Turn | None = None

    @property
    def _can_continue(self) -> bool:
        return self.stretch.stop <= self._stretches.resumable

    @property
    def _replays(self) -> bool:
        return self._follows_seed or not self._can_continue

    @property
    def position(self) -> int:
        """Return where the first token that has not been sent comes in this turn's output."""
        assert self._turn is not None
        return len(self.tokens) - self._turn.resumed + self._turn.replays

    @property
    def must_stop(self) -> bool:
        """Return whether the turn must end now."""
        turn = self._turn
        assert turn is not None
        return turn.differs or (turn.pause_asked and self.pause_cost(urgent=turn.urgent) < NEVER)

    def begin_turn(self) -> tuple[list[int], dict[str, Any]]:
        """Return the prompt and the parameters of the next upstream request."""
        sent = len(self.tokens)
        start = self.stretch.start if self._replays else sent
        self._turn = _Turn(time.monotonic(), sent, sent - start)
        length = self.stretch.stop - start
        # The first seed would repeat the random numbers of the first tokens.
        seed = random.Random(f"{self._seed} {start}").getrandbits(63) if start else self._seed
        # The penalties stay right, because `prompt_ignore_length` covers only the true prompt.
        return self.prompt + self.tokens[:start], self._params | {
            "max_tokens": length,
            "min_tokens": min(max(0, self._params["min_tokens"] - start), length),
            "seed": seed,
        }

    def has_caught_up(self, output: Output) -> bool:
        """Check this turn's output so far against what was sent. Return whether it covers that."""
        turn = self._turn
        assert turn is not None
        drawn = output.token_ids[turn.checked : turn.replays]
        start = turn.resumed - turn.replays + turn.checked
        turn.checked += len(drawn)
        ended_early = bool(output.finish_reason) and turn.checked < turn.replays
        turn.differs = ended_early or drawn != self.tokens[start : start + len(drawn)]
        return turn.checked == turn.replays and not turn.differs

    def end_turn(self) -> None:
        """Prepare an unfinished choice for its next turn, or raise if it cannot have one."""
        turn, self._turn = self._turn, None
        assert turn is not None
        self.stretch = self._stretches.at(len(self.tokens))
        failed = turn.differs or turn.checked < turn.replays
        self._failed_replays = self._failed_replays + 1 if failed else 0
        if self._can_continue and (turn.differs or self._failed_replays == REPLAY_TRIES):
            self._follows_seed = False
            log.warning(
                "A paused choice could not be replayed from its seed. It continues after its %d "
                "tokens with other random numbers, so its seed will not reproduce it.",
                len(self.tokens),
            )
        elif self._failed_replays == REPLAY_TRIES:
            raise EngineError(
                "The request was paused to let others run, and TensorRT-LLM could not reproduce "
                "its output so far. Send it again."
            )

    def pause_cost(self, *, urgent: bool) -> float:
        """Return how many tokens a pause would have to replay, or more if it risks something."""
        turn = self._turn
        if turn is None:
            return NEVER
        if not self._replays:
            return 0
        # A replay may take at most half of a turn, or choices that take turns would barely advance.
        repaid = len(self.tokens) - turn.resumed >= turn.replays
        if self._can_continue:
            if repaid:
                return self.position + 1
            return _LAST_RESORT if urgent else NEVER
        # Most structured answers are short enough to end within a turn.
        had_turn = time.monotonic() - turn.started >= TURN
        if self._can_replay and repaid and had_turn:
            return _LAST_RESORT + self.position
        return NEVER

    def pause(self, *, urgent: bool) -> None:
        if self._turn is not None:
            self._turn.pause_asked = True
            self._turn.urgent |= urgent
