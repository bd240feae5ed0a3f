"""The probe sends the same requests one by one and then together, and reads the metrics."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from adapters.errors import LoraplexError
from app.cli.remote import read_error
from app.observability.remedies import queue_limit_in, remedy_for

PROMPT_TOKENS = 128
OUTPUT_TOKENS = (16, 256)
"""The output length stays in this range, so that requests overlap even on the fastest model."""
SECONDS_PER_REQUEST = 1.0
TIMEOUT = 120


class InconclusiveError(LoraplexError):
    """The probe could not be carried out, which says nothing about batching."""


class _RefusedError(InconclusiveError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Round:
    seconds: float
    steps: int
    ratio: float
    """This is the mean number of requests in a forward pass."""
    blocked: Mapping[str, float]
    """This maps each limit to the share of passes in which it kept a request waiting."""


@dataclass(frozen=True)
class Probe:
    engine: Mapping[str, str]
    """These are the labels of the metric `loraplex_engine_info`."""
    base: str
    models: Sequence[str]
    """This names the model that each client asked for."""
    prompt_tokens: int
    output_tokens: int
    alone: Round
    together: Round
    refused: Mapping[str, float] = field(default_factory=dict)
    """This counts the server's refusals since start-up by reason, if the server tells them."""

    @property
    def speedup(self) -> float:
        return self.alone.seconds / self.together.seconds


class _Scrape:
    def __init__(self, text: str) -> None:
        try:
            self._samples = [s for f in text_string_to_metric_families(text) for s in f.samples]
        except ValueError:
            self._samples = []
        if not self.labels("loraplex_engine_info"):
            raise InconclusiveError("its /metrics has no loraplex series, so it is not loraplex.")

    def total(self, name: str) -> float:
        return sum(sample.value for sample in self._samples if sample.name == name)

    def labels(self, name: str) -> dict[str, str]:
        return next((sample.labels for sample in self._samples if sample.name == name), {})

    def by_reason(self, name: str) -> dict[str, float]:
        totals: dict[str, float] = {}
        for sample in self._samples:
            if sample.name == name:
                reason = sample.labels["reason"]
                totals[reason] = totals.get(reason, 0) + sample.value
        return totals


async def run_probe(root: str, headers: Mapping[str, str], clients: int) -> Probe:
    timeout, connector = aiohttp.ClientTimeout(TIMEOUT), aiohttp.TCPConnector(limit=0)
    try:
        async with aiohttp.ClientSession(
            headers=headers, timeout=timeout, connector=connector
        ) as session:
            return await _Prober(session, root).run(clients)
    except TimeoutError:
        raise InconclusiveError(f"a request had no answer within {TIMEOUT} s.") from None
    except aiohttp.ClientError as error:
        raise InconclusiveError(f"{root} is not answering ({error}).") from None


class _Prober:
    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self._session = session
        self._root = root

    async def run(self, clients: int) -> Probe:
        first = await self._scrape()
        engine = first.labels("loraplex_engine_info")
        on_device = first.labels("vllm:lora_requests_info").get("running_lora_adapters", "")
        base, adapters = await self._choose_models(clients, set(on_device.split(",")))
        models = list(islice(cycle([*adapters, base]), clients))

        context, per_pass = int(engine["max_model_len"]), int(engine["max_num_batched_tokens"])
        prompt = max(1, min(PROMPT_TOKENS, context // 4, 8 * per_pass))
        fewest, most = OUTPUT_TOKENS
        trial = await self._round([base], 1, min(8, context - 1), together=False)
        affordable = int(SECONDS_PER_REQUEST * min(8, context - 1) / trial.seconds)
        output = min(max(fewest, affordable), most, context - prompt)

        alone = await self._round(models, prompt, output, together=False)
        together = await self._round(models, prompt, output, together=True)
        refused = (await self._scrape()).by_reason("loraplex_requests_refused_total")
        return Probe(engine, base, models, prompt, output, alone, together, refused)

    async def _choose_models(self, count: int, on_device: set[str]) -> tuple[str, list[str]]:
        """Return the base model and up to `count` adapters, each warmed up by one request."""
        listed: list[dict[str, Any]] = msgspec.json.decode(await self._call("/v1/models"))["data"]
        base = next(model["id"] for model in listed if not model.get("parent"))
        await self._complete(base, 1, 1)
        # Adapters already on the device come first, so that the probe evicts as few as it can.
        names = sorted(
            (m["id"] for m in listed if m.get("parent")), key=lambda n: n not in on_device
        )
        usable: list[str] = []
        for name in names[: 4 * count]:
            if len(usable) == count:
                break
            try:
                await self._complete(name, 1, 1)
                usable.append(name)
            except _RefusedError as error:
                if error.status not in (400, 404):
                    raise
        return base, usable

    async def _round(self, models: list[str], prompt: int, output: int, *, together: bool) -> Round:
        # Opening the connections first lets the requests arrive at the same moment.
        await asyncio.gather(*(self._call("/health/live") for _ in models))
        before, began = await self._scrape(), time.perf_counter()
        if together:
            requests = [self._complete(model, prompt, output) for model in models]
            for result in await asyncio.gather(*requests, return_exceptions=True):
                if result:
                    raise result
        else:
            for model in models:
                await self._complete(model, prompt, output)
        seconds = time.perf_counter() - began
        after = await self._settled_scrape()

        def gain(name: str) -> float:
            return after.total(name) - before.total(name)

        steps = int(gain("loraplex_step_requests_count"))
        if steps <= 0 or gain("process_start_time_seconds"):
            raise InconclusiveError(
                "its metrics did not follow the requests. If this URL is a load balancer, "
                "give the URL of one replica."
            )
        earlier, later = (s.by_reason("loraplex_admission_blocked_total") for s in (before, after))
        blocked = {limit: (count - earlier[limit]) / steps for limit, count in later.items()}
        return Round(seconds, steps, gain("loraplex_step_requests_sum") / steps, blocked)

    async def _settled_scrape(self) -> _Scrape:
        """Scrape after a pause, since an engine that is polled reports its last passes late."""
        await asyncio.sleep(0.3)
        return await self._scrape()

    async def _scrape(self) -> _Scrape:
        return _Scrape((await self._call("/metrics")).decode(errors="replace"))

    async def _complete(self, model: str, prompt: int, output: int) -> None:
        # Random ids miss the prefix cache, and these are in every vocabulary.
        ids = random.choices(range(16, 256), k=prompt)
        body = {"model": model, "prompt": ids, "max_tokens": output}
        await self._call("/v1/completions", body | {"temperature": 0, "ignore_eos": True})

    async def _call(self, path: str, body: Mapping[str, Any] | None = None) -> bytes:
        method = "POST" if body else "GET"
        async with self._session.request(method, self._root + path, json=body) as response:
            if response.status == 200:
                return await response.read()
            reason = (await read_error(response)).message
        if response.status == 401:
            raise InconclusiveError("the server wants a key. Pass the right one with --api-key.")
        if reason is None:
            reason = "this does not look like a loraplex server."
        elif limit := queue_limit_in(reason):
            reason += f" {remedy_for(limit, {})}"
        raise _RefusedError(f"{path} answered {response.status}: {reason}", response.status)
