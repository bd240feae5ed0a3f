"""The way in to the sandbox.

Nobody knows what a job will cost, so each starts in a quick lane, and moves to a slower one when it
has run long. If that lane is taken, the job gives way: it is killed, and starts again in its turn.
Each lane has a worker for itself, so slow jobs never occupy those that new jobs need.
"""

import asyncio
import pickle
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from app.errors import ApiError
from app.sandbox import limits
from app.sandbox.lane import Lane
from app.sandbox.messages import TEMPLATE_REFUSED, PackedRenderJob, Reply, Setup, TemplateError
from app.sandbox.workers import Worker, WorkerPool
from engines.matcher import grammar_hash
from engines.protocol import Grammar

Kind = Literal["grammar", "template"]

_TIME = f"more than {limits.CPU_SECONDS:g} s of CPU time"
_MEMORY = f"more than {limits.MEMORY_BYTES >> 20} MiB of memory"
_SIMPLIFY = "Use fewer optional properties, shorter chains of `$ref` and smaller repetitions."
_CORRECT = "Correct the template, or send fewer messages and smaller `chat_template_kwargs`."
_TOO_SLOW: dict[Kind, str] = {
    "grammar": f"The schema or grammar needs {_TIME} to compile. {_SIMPLIFY}",
    "template": f"The chat template needs {_TIME} for these messages. {_CORRECT}",
}
_CRASHED: dict[Kind, str] = {
    "grammar": f"The schema or grammar is nested too deeply, or needs {_MEMORY}. {_SIMPLIFY}",
    "template": f"The chat template recurses too deeply, or needs {_MEMORY}. {_CORRECT}",
}


@dataclass(frozen=True)
class _Job:
    kind: Kind
    key: bytes
    """This is a SHA-256 of all that the result depends on."""
    pickled: bytes
    group: Hashable
    """A lane shares its time between groups. A group's jobs have one template, and like sizes."""


@dataclass
class _Flight:
    """A job that is waiting or running, which all the requests that need it share."""

    task: asyncio.Task[Reply]
    requests: int = 0


class Sandbox:
    """The processes start in the background, and a job that comes too early waits for them."""

    def __init__(self, setup: Setup) -> None:
        slower = [Lane(limits.MEDIUM_SECONDS), Lane(limits.CPU_SECONDS)]
        self._lanes: dict[Kind, list[Lane]] = {
            "grammar": [Lane(limits.QUICK_SECONDS), *slower],
            "template": [Lane(limits.QUICK_SECONDS), *slower],
        }
        self._pool = WorkerPool(setup, size=len(self._lanes) + len(slower))
        self._flights: dict[bytes, _Flight] = {}
        self._deadlines: set[asyncio.Timeout] = set()
        self._verdicts: OrderedDict[bytes, tuple[Reply, float]] = OrderedDict()

    async def check(self, grammar: Grammar) -> None:
        """Raise an `ApiError` unless it is safe for the engine to compile this grammar."""
        group = len(grammar.text).bit_length()
        reply = await self._result(
            _Job("grammar", grammar_hash(grammar), pickle.dumps(grammar), group)
        )
        if reply.refused:
            raise ApiError(reply.text)

    async def render(self, job: PackedRenderJob) -> str:
        """Return the prompt that the template writes, or raise an `ApiError`."""
        group = (job.template, len(job.pickled).bit_length())
        reply = await self._result(_Job("template", job.sha256, job.pickled, group))
        if reply.refused:
            error = TemplateError if reply.text.startswith(TEMPLATE_REFUSED) else ApiError
            raise error(reply.text, param="messages")
        return reply.text

    async def close(self) -> None:
        """End the processes. Requests that still wait for a job get their 503 at once."""
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        await self._pool.close()

    async def _result(self, job: _Job) -> Reply:
        """Return the job's result. The job is killed when the last of its callers is cancelled."""
        if reply := self._recall(job.key):
            return reply
        if job.key not in self._flights:
            self._flights[job.key] = _Flight(asyncio.create_task(self._run_and_remember(job)))
        flight = self._flights[job.key]
        flight.requests += 1
        deadline = asyncio.timeout(limits.WAIT_SECONDS)
        self._deadlines.add(deadline)
        try:
            async with deadline:
                return await asyncio.shield(flight.task)
        except TimeoutError:
            raise ApiError(
                "The server is busy with other requests' schemas and chat templates. Try again.",
                status=503,
                code="server_busy",
                headers={"Retry-After": "5"},
            ) from None
        finally:
            self._deadlines.remove(deadline)
            flight.requests -= 1
            if not flight.requests:
                del self._flights[job.key]
                flight.task.cancel()

    def _recall(self, key: bytes) -> Reply | None:
        if key not in self._verdicts:
            return None
        reply, made = self._verdicts[key]
        if reply.refused and time.monotonic() - made > limits.REFUSAL_SECONDS:
            del self._verdicts[key]
            return None
        self._verdicts.move_to_end(key)
        return reply

    async def _run_and_remember(self, job: _Job) -> Reply:
        reply = await self._run(job)
        # A prompt is not kept, since a template can write the time of day into it.
        if reply.refused or job.kind == "grammar":
            self._verdicts[job.key] = reply, time.monotonic()
            if len(self._verdicts) > limits.VERDICTS:
                self._verdicts.popitem(last=False)
        return reply

    async def _run(self, job: _Job) -> Reply:
        """Take the job through the lanes until it has a result. Only the last lane refuses it."""
        lanes = self._lanes[job.kind]
        while lanes:
            has_all_memory = len(lanes) == 1
            memory = limits.MEMORY_BYTES if has_all_memory else limits.FIRST_MEMORY_BYTES
            result, later = await self._attempt(job, lanes, memory)
            if isinstance(result, Reply):
                return result
            if result == "ran long":
                lanes = later
            elif has_all_memory:
                return Reply(_CRASHED[job.kind], refused=True)
            else:
                lanes = lanes[-1:]
        return Reply(_TOO_SLOW[job.kind], refused=True)

    async def _attempt(
        self, job: _Job, lanes: list[Lane], memory: int
    ) -> tuple[Reply | Literal["ran long", "crashed"], list[Lane]]:
        """Start the job in the first lane, and move it on for as long as the next one is free.

        Return how it ended, and the lanes that it did not reach.
        """
        lane, *later = lanes
        await lane.enter(job.group)
        worker: Worker | None = None
        try:
            worker = await self._pool.take(job.kind)
            worker.begin(job.kind, job.pickled, memory)
            while True:
                if not later:
                    worker.lower_priority()
                if await worker.finishes_within(lane.cpu_seconds):
                    return worker.reply.result() or "crashed", later
                if not later or later[0].busy:
                    return "ran long", later
                await later[0].enter(job.group)
                lane.leave()
                lane, *later = later
        finally:
            if worker:
                self._pool.give_back(worker)
            lane.leave()
