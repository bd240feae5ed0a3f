"""This module runs a request in the executor, as one upstream request for each turn of a choice."""

import asyncio
import logging
from contextlib import ExitStack, aclosing

from adapters.identity import AdapterRef, Tier
from engines.mailbox import Mailbox
from engines.protocol import Delta, EngineError, PromptTokens, Request, Summary, UnknownTokens
from engines.trtllm.deltas import next_delta
from engines.trtllm.executor import Lora
from engines.trtllm.parts import EngineParts
from engines.trtllm.places import Claim
from engines.trtllm.relay import Output
from engines.trtllm.sampling import Translation
from engines.trtllm.sequence import Sequence
from engines.trtllm.stretches import plan_stretches

log = logging.getLogger("loraplex")


class ActiveRequest:
    """This runs one request, whose mailbox ends when the last choice does.

    `task` goes on until the executor has released the request too.
    """

    def __init__(self, request: Request, parts: EngineParts) -> None:
        self._request = request
        self._parts = parts
        self._owner = request.tenant, request.adapter.name if request.adapter else "", self
        self._open = set(range(len(request.prompts) * len(request.seeds)))
        self._translations: list[Translation] = []
        self._sequences: dict[int, Sequence] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._claims: dict[int, Claim] = {}
        self._submitted: set[int] = set()
        self._answering: set[int] = set()
        self._cached: dict[int, int] = {}  # Each prompt that has been prefilled has an entry.
        self._source: Tier | None = None
        self._digest: str | None = None
        self._pausing = False
        # Metering ends with the mailbox, so that a serial client never counts as two requests.
        self._metered = ExitStack()
        self.mailbox = Mailbox(self._stop, self._cancel)
        self.task = asyncio.create_task(self._run())

    @property
    def ended(self) -> bool:
        return not self._open

    @property
    def running(self) -> bool:
        return bool(self._answering)

    def fail(self, error: Exception) -> None:
        self.mailbox.fail(error)
        self._cancel()

    def pause_cost(self, *, urgent: bool) -> float:
        return sum(self._sequences[c].pause_cost(urgent=urgent) for c in self._submitted)

    def pause(self, *, urgent: bool) -> None:
        """Take every choice out of the executor and its queue, and so give up the adapter."""
        if not self._pausing:
            self._pausing = True
            for choice in self._tasks.keys() - self._submitted:
                self._withdraw(choice)
        for choice in self._submitted:
            self._sequences[choice].pause(urgent=urgent)

    async def _run(self) -> None:
        request, parts = self._request, self._parts
        try:
            self._translations = [
                parts.translator.translate(request.sampling, len(prompt))
                for prompt in request.prompts
            ]
            if request.sampling.guide is not None:
                await asyncio.to_thread(
                    parts.arguments.grammar_checker.check, request.sampling.guide
                )
            if request.adapter is None:
                await self._run_choices(None)
            else:
                await self._run_on(request.adapter)
        except Exception as error:
            self.fail(error)

    async def _run_on(self, adapter: AdapterRef) -> None:
        store = self._parts.store_for(adapter)
        source = store.tier_of(adapter)
        async with store.copies.use(adapter) as use:
            while self._open:
                async with store.lease(use.copy, self, new=not self._cached) as lora:
                    if not use.begun:
                        use.begun, self._source, self._digest = True, source, use.copy.info.digest
                        store.count_arrival(source)
                    await self._run_choices(lora)

    async def _run_choices(self, lora: Lora | None) -> None:
        """Run the open choices until they end, or the request is paused."""
        n, block = len(self._request.seeds), self._parts.arguments.reuse_block
        self._pausing = False
        self._metered.enter_context(self._parts.meter.in_flight(len(self._open)))
        for number, prompt in enumerate(self._request.prompts):
            # A prompt's first choice prefills it, and the others reuse its KV.
            prefilled = asyncio.Event()
            if block is None or len(prompt) <= block:
                prefilled.set()
            choices = [c for c in range(number * n, (number + 1) * n) if c in self._open]
            for choice in choices:
                self._start_choice(choice, lora, prefilled, leads=choice == choices[0])
        await asyncio.wait(self._tasks.values())
        self._tasks.clear()
        self._metered.close()

    def _start_choice(
        self, choice: int, lora: Lora | None, prefilled: asyncio.Event, *, leads: bool
    ) -> None:
        task = asyncio.create_task(self._run_choice(choice, lora, prefilled, leads=leads))
        self._tasks[choice] = task
        # The others must also start if the leading choice is stopped before its first token.
        if leads:
            task.add_done_callback(lambda _: prefilled.set())

    async def _run_choice(
        self, choice: int, lora: Lora | None, prefilled: asyncio.Event, *, leads: bool
    ) -> None:
        places, sequence = self._parts.places, self._sequence(choice)
        if not leads:
            await prefilled.wait()
        try:
            while choice in self._open and not self._pausing:
                claim = places.claim(
                    self._owner,
                    sequence,
                    self._kv_tokens(sequence),
                    new=not self._cached,
                    priority=self._request.priority,
                    weight=self._request.tenant_weight,
                )
                self._claims[choice] = claim
                try:
                    await claim.granted.wait()
                    self._submitted.add(choice)
                    await self._use_place(choice, lora, prefilled)
                finally:
                    self._submitted.discard(choice)
                    self._answering.discard(choice)
                    places.release(self._claims.pop(choice))
        except Exception as error:
            self.fail(error)

    async def _use_place(self, choice: int, lora: Lora | None, prefilled: asyncio.Event) -> None:
        """Take turns until the choice ends, is paused, or finds no KV cache for a stretch."""
        sequence, claim = self._sequences[choice], self._claims[choice]
        while choice in self._open and not self._pausing:
            reserved = self._kv_tokens(sequence)
            await self._take_turn(choice, lora, prefilled)
            if not self._parts.places.extend(claim, self._kv_tokens(sequence) - reserved):
                return

    def _kv_tokens(self, sequence: Sequence) -> int:
        """Return what upstream reserves for a turn: whole blocks, up to its last possible token."""
        length = len(sequence.prompt) + sequence.stretch.stop
        return length + -length % self._parts.arguments.kv_block

    async def _take_turn(self, choice: int, lora: Lora | None, prefilled: asyncio.Event) -> None:
        """Submit a choice, and pass its tokens on until it or its stretch ends, or it is paused."""
        parts, sequence = self._parts, self._sequences[choice]
        prompt, params = sequence.begin_turn()
        stream = parts.executor.stream(prompt, params, lora, self._request.cache_salt or None)
        async with aclosing(stream):
            async for output in stream:
                if choice not in self._answering:
                    self._answering.add(choice)
                    prefilled.set()
                    self._count_prompt(choice, output.cached_tokens)
                if sequence.has_caught_up(output):
                    self._pass_on(choice, output)
                if choice not in self._open:
                    return
                if len(sequence.tokens) >= sequence.stretch.stop:
                    sequence.end_turn()
                    return
                if sequence.must_stop:
                    parts.meter.count_pause()
                    sequence.end_turn()
                    return
            raise EngineError(f"{parts.arguments.runtime.name} dropped the request.")

    def _sequence(self, choice: int) -> Sequence:
        if choice not in self._sequences:
            number, index = divmod(choice, len(self._request.seeds))
            prompt = self._request.prompts[number]
            self._sequences[choice] = Sequence(
                prompt,
                self._translations[number].params,
                self._request.seeds[index],
                plan_stretches(self._request, len(prompt), self._parts.arguments.max_prompt),
                seeded="seed" not in self._parts.translator.unsupported,
            )
        return self._sequences[choice]

    def _count_prompt(self, choice: int, reused: int) -> None:
        """Account for the prefill of a choice's first turn. Later turns are not counted."""
        sequence, number = self._sequences[choice], choice // len(self._request.seeds)
        if not sequence.tokens:
            self._parts.places.credit(self._claims[choice], reused)
            cached, shared = (0, reused) if number in self._cached else (reused, 0)
            self._cached.setdefault(number, cached)
            self._parts.listener(PromptTokens(len(sequence.prompt) - reused, cached, shared))

    def _pass_on(self, choice: int, output: Output) -> None:
        parts, sequence = self._parts, self._sequences[choice]
        translation = self._translations[choice // len(self._request.seeds)]
        name = parts.arguments.runtime.name
        delta = next_delta(choice, output, sequence, self._request.sampling, translation, name)
        sequence.tokens += delta.tokens
        if unknown := sum(token in parts.translator.unmasked for token in delta.tokens):
            parts.listener(UnknownTokens(unknown))
        bounded = sequence.max_tokens < self._request.sampling.max_tokens
        if bounded and delta.finish_reason == "length":
            log.warning(
                "A reply without max_tokens ended with finish_reason length after %d tokens. %s "
                "cannot resume structured output, or without chunked prefill any reply that "
                "outgrows the longest prompt. Set max_tokens to allow more.",
                len(sequence.tokens),
                name,
            )
        if delta.tokens or delta.finish_reason:
            self._post(delta)

    def _post(self, delta: Delta) -> None:
        self.mailbox.post(delta)
        if delta.finish_reason:
            self._open.remove(delta.choice)
        if self.ended:
            self._metered.close()
            cached = sum(self._cached.values())
            self.mailbox.finish(
                Summary(
                    adapter_source=self._source, adapter_digest=self._digest, cached_tokens=cached
                )
            )

    def _stop(self, choice: int) -> None:
        if choice in self._open:
            self._post(Delta(choice, [], "stop"))
            if choice in self._tasks:
                self._withdraw(choice)
            elif self.ended and not self._tasks:
                self.task.cancel()

    def _cancel(self) -> None:
        if self._open and not self._tasks:
            self.task.cancel()
        for choice in self._open & self._tasks.keys():
            self._withdraw(choice)
        self._open.clear()
        self._metered.close()

    def _withdraw(self, choice: int) -> None:
        """Cancel a choice's task. Its place is free at once, since an abort may go unconfirmed."""
        self._tasks[choice].cancel()
        if choice in self._claims:
            self._parts.places.release(self._claims[choice])
