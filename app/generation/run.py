"""This module reads a submitted request's output from the engine, as text for each choice."""

import asyncio
from collections.abc import Callable, Sequence

from adapters.errors import LoraplexError
from app.generation.choice import Choice
from app.generation.job import ChoiceDelta, GenerationJob
from app.generation.logprob_limit import check_entries
from engines.protocol import Delta, EngineInfo, Generation, Summary

_DELTAS_PER_TURN = 1024
"""A lagging reader handles this many deltas at a time, so that other requests run in between."""


class Run:
    """A run is one submitted request. Read it once, with `next_deltas` or with `whole`."""

    def __init__(
        self,
        info: EngineInfo,
        job: GenerationJob,
        model: str,
        generation: Generation,
        on_tokens: Callable[[int], None],
    ) -> None:
        self.job = job
        self.model = model
        self.prompt_tokens = sum(map(len, job.prompts))
        self.completion_tokens = 0
        self.done = False
        self._generation = generation
        self._batches = aiter(generation)
        self._backlog: list[Delta] = []
        self._on_tokens = on_tokens
        self._open = len(job.prompts) * len(job.request.seeds)
        self.seeds: Sequence[int | None] = job.request.seeds * len(job.prompts)
        """Each choice has its seed here, or None if the engine cannot reproduce it from a seed."""
        if "seed" in info.unsupported:
            self.seeds = [None] * self._open
        self._logprobs = job.request.sampling.logprobs
        self._choices = [Choice(job, index) for index in range(self._open)]
        self._changed: dict[Choice, None] = {}
        """These choices have output that has not been taken, in the order that it came."""
        self._untaken_tokens = 0
        self._ended = False
        self._reader: asyncio.Task[None] | None = None
        self._news = asyncio.Event()
        self._error: Exception | None = None

    @property
    def summary(self) -> Summary:
        """Return the engine's figures for this request, which are complete once `done` is true."""
        return self._generation.summary

    def prompt_index(self, index: int) -> int:
        return index // len(self.job.request.seeds)

    async def begin(self) -> None:
        """Wait for the first deltas. If the engine refuses the request, this raises its error."""
        self._backlog = await anext(self._batches)

    async def next_deltas(self) -> list[ChoiceDelta]:
        """Wait for new output, and return one delta for each choice that has any."""
        if self._reader is None:
            await self._advance()
        elif not self._error:
            await self._news.wait()
            self._news.clear()
        if self._error and not self._changed:
            raise self._error
        # The last deltas must go out together with the summary, which comes after them.
        if self._reader and not self._open:
            await asyncio.wait([self._reader])
        changed, self._changed, self._untaken_tokens = self._changed, {}, 0
        self.done = self._ended
        return list(map(Choice.take, changed))

    def read_ahead(self) -> None:
        """Keep reading the engine from now on, even between calls of `next_deltas`.

        Call this between those calls when the client lags. Output then waits in the choices,
        where it is compact and counted, and stop strings still end their choices on time.
        """
        self._reader = self._reader or asyncio.create_task(self._read_to_end())

    async def whole(self) -> list[ChoiceDelta]:
        """Wait for the end, and return one delta for each choice with all of its output."""
        while not self._ended:
            await self._advance()
        self.done = True
        return [choice.take() for choice in self._choices]

    async def _read_to_end(self) -> None:
        """Read until the generation ends. Closing it, as every caller must, ends this too."""
        try:
            while not self._ended:
                await self._advance()
                self._news.set()
        except StopAsyncIteration:
            # The generation was closed, so nobody reads on.
            pass
        except Exception as error:
            # A traceback would keep this run's output in memory, in a reference cycle.
            self._error = error.with_traceback(None) if isinstance(error, LoraplexError) else error
            self._generation.close()
            self._news.set()

    async def _advance(self) -> None:
        """Add one batch of the engine's deltas to their choices."""
        deltas, self._backlog = self._backlog or await anext(self._batches), []
        if len(deltas) > _DELTAS_PER_TURN:
            deltas, self._backlog = deltas[:_DELTAS_PER_TURN], deltas[_DELTAS_PER_TURN:]
            await asyncio.sleep(0)
        count = 0
        for delta in deltas:
            choice = self._choices[delta.choice]
            if choice.finished:
                continue
            self._changed[choice] = None
            count += choice.add(delta)
            if choice.finished:
                self._open -= 1
                if not delta.finish_reason:
                    self._generation.stop(delta.choice)
        if count:
            self.completion_tokens += count
            self._untaken_tokens += count
            self._on_tokens(count)
            if self._logprobs is not None:
                check_entries(self._untaken_tokens, self._logprobs)
        if not self._open:
            # The engine sends the summary after its last delta, and the last chunk needs it.
            async for _ in self._batches:
                pass
            self._ended = True
