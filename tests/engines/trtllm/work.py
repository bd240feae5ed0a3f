"""Work for the queues to schedule, and a clock that the tests move by hand."""

import asyncio
from types import SimpleNamespace


class Work:
    def __init__(self, cost=0):
        self.cost = cost
        self.paused = self.urgent = False

    def pause_cost(self, *, urgent):
        return self.cost

    def pause(self, *, urgent):
        self.paused, self.urgent = True, urgent


class Clock:
    """Stands in for `time` in the modules given, whose queues then review in every loop turn."""

    def __init__(self, monkeypatch, *modules):
        self.now = 1000.0
        for module in modules:
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
            monkeypatch.setattr(module, "REVIEW_SECONDS", 0, raising=False)

    async def advance(self, seconds=0):
        await self._settle()
        self.now += seconds
        await self._settle()

    async def _settle(self):
        for _ in range(10):
            await asyncio.sleep(0)
