"""A lane lets one job run at a time, and decides which of the waiting jobs is next."""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class _Group:
    seconds: float
    """The group's jobs have had the lane for this long, counted from the lane's clock."""
    waiting: dict[asyncio.Future[None], None] = field(default_factory=dict)
    newest_next: bool = False


class Lane:
    """Jobs that look alike form a group, and the group that has had the least time goes next.

    So a flood of slow jobs delays another group's job by one turn. Inside a group, the oldest and
    the newest job take turns: none starves, and one that follows a burst does not wait for it all.
    """

    def __init__(self, cpu_seconds: float) -> None:
        self.cpu_seconds = cpu_seconds
        """A job must leave the lane once it has used this much CPU time."""
        self.busy = False
        self._groups: dict[Hashable, _Group] = {}
        self._running = _Group(0.0)
        self._began = 0.0
        self._clock = 0.0
        """A new group starts here, level with the running one, so that idling earns nothing."""

    async def enter(self, key: Hashable) -> None:
        """Wait for a turn. This does not suspend if the lane is free. Call `leave` afterwards."""
        group = self._groups.setdefault(key, _Group(self._clock))
        turn = asyncio.Future[None]()
        group.waiting[turn] = None
        if not self.busy:
            self._start_next()
        try:
            await turn
        except asyncio.CancelledError:
            group.waiting.pop(turn, None)
            if not turn.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        self._running.seconds += time.monotonic() - self._began
        self.busy = False
        self._start_next()

    def _start_next(self) -> None:
        while not self.busy:
            self._groups = {key: group for key, group in self._groups.items() if group.waiting}
            if not self._groups:
                return
            group = min(self._groups.values(), key=lambda group: group.seconds)
            turn = next(reversed(group.waiting) if group.newest_next else iter(group.waiting))
            del group.waiting[turn]
            if not turn.cancelled():
                group.newest_next = not group.newest_next
                self._running, self._clock, self._began = group, group.seconds, time.monotonic()
                self.busy = True
                turn.set_result(None)
