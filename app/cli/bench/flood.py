"""This module sends the flood of the `neighbour` workloads, and counts what it gets.

Its requests are not streamed. Parsing hundreds of streams would keep the event loop busy, and that
delay would be counted in the quiet client's times.
"""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count, cycle, repeat
from typing import Any

import aiohttp
import msgspec

from app.cli.bench.client import Client, StatusError
from app.cli.bench.result import FloodPartResult
from app.cli.bench.workloads import BenchError, FloodPart, Workload

REQUEST_ERRORS = (BenchError, TimeoutError, aiohttp.ClientError)
RETRY_SECONDS = 0.1
"""A client waits this long after a failure, so that quick refusals do not keep it busy."""
_OPTIONAL_PROPERTIES = 400
_TAG = "??????"
_TAG_NUMBERS = count(secrets.randbelow(16**6))
"""They count up so that none repeats, from a random start so that an earlier run is no help."""


def failure_kind(error: Exception) -> str:
    """Return the name under which one of `REQUEST_ERRORS` is counted."""
    if isinstance(error, StatusError):
        return str(error.status)
    if isinstance(error, TimeoutError):
        return "timed out"
    return "cut short" if isinstance(error, BenchError) else "connection lost"


@dataclass
class PartTally:
    """This adds up what one part of the flood got, over all runs."""

    part: FloodPart
    seconds: list[float] = field(default_factory=list)
    output_tokens: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    last_failure: str | None = None

    def result(self) -> FloodPartResult:
        return FloodPartResult(
            name=self.part.name,
            answered=len(self.seconds),
            output_tokens=self.output_tokens,
            slowest_answer_ms=round(1000 * max(self.seconds), 2) if self.seconds else None,
            failures=dict(self.failures),
            last_failure=self.last_failure,
        )


class Flooder:
    def __init__(
        self, client: Client, workload: Workload, parts: tuple[FloodPart, ...], adapters: list[str]
    ) -> None:
        self.tallies = [PartTally(part) for part in parts]
        self.rates: list[float] = []
        """Each run adds its output tokens a second, from its start to its last answer."""
        self._client = client
        self._workload = workload
        self._adapters: Iterator[str | None] = cycle(adapters) if adapters else repeat(None)
        self._sending = False
        self._last_answer = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Flood the server during the block. Its end waits for the requests in flight."""
        start, before = time.perf_counter(), self._count_tokens()
        self._sending = True
        try:
            async with asyncio.TaskGroup() as clients:
                for tally in self.tallies:
                    for _ in range(tally.part.clients):
                        clients.create_task(self._send_in_turn(tally))
                yield
                self._sending = False
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        tokens = self._count_tokens() - before
        self.rates.append(round(tokens / (self._last_answer - start), 1) if tokens else 0.0)

    def _count_tokens(self) -> int:
        return sum(tally.output_tokens for tally in self.tallies)

    async def _send_in_turn(self, tally: PartTally) -> None:
        adapter = next(self._adapters)
        while self._sending:
            body = self._body(tally.part, adapter)
            started = time.perf_counter()
            try:
                tokens = await self._client.complete_unstreamed(body)
            except REQUEST_ERRORS as error:
                tally.failures[failure_kind(error)] += 1
                tally.last_failure = str(error) or failure_kind(error)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._last_answer = time.perf_counter()
                tally.seconds.append(self._last_answer - started)
                tally.output_tokens += tokens
            if tally.part.rotates:
                adapter = next(self._adapters)

    def _body(self, part: FloodPart, adapter: str | None) -> bytes:
        sizes = replace(
            self._workload,
            input_tokens=part.input_tokens,
            output_tokens=part.output_tokens,
            n=part.n,
        )
        # There is no seed, because some servers sample each seeded sequence separately.
        changes: dict[str, Any] = {"stream": False, "stream_options": None, "seed": None}
        if part.schema_objects:
            schema = {"name": "slow", "schema": msgspec.Raw(slow_schema(part.schema_objects))}
            changes["response_format"] = {"type": "json_schema", "json_schema": schema}
            changes["ignore_eos"] = False  # A schema decides where the text ends.
        return self._client.body(sizes, adapter, **changes)


def slow_schema(objects: int) -> bytes:
    """Return a valid schema that is slow to compile. Its names are new, so that no cache helps."""
    tag = f"{next(_TAG_NUMBERS) % 16**6:06x}"
    return _schema_template(objects).replace(_TAG.encode(), tag.encode())


@cache
def _schema_template(objects: int) -> bytes:
    def closed(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "additionalProperties": False}

    def optional_flags(group: int) -> dict[str, Any]:
        names = (f"{_TAG}{group}_{index}" for index in range(_OPTIONAL_PROPERTIES))
        return closed({name: {"type": "boolean"} for name in names})

    groups = {f"group{group}": optional_flags(group) for group in range(objects)}
    return msgspec.json.encode(closed(groups) | {"required": list(groups)})
