"""The engine core: it takes commands, runs one step at a time, and reports each in a frame.

It knows the device only through `StepRunner`, so the tests can run it without a model.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Protocol

from adapters.errors import AdapterError, LoraplexError
from engines.native.process import messages
from engines.native.process.messages import Frame, Refusal
from engines.native.scheduling.adapter_cache import AdapterCache, CachedAdapter
from engines.native.scheduling.scheduler import Scheduler
from engines.native.scheduling.sequence import ScheduledBatch, Sequence, SequenceGroup, StepOutput
from engines.protocol import (
    Delta,
    FinishReason,
    Grammar,
    InvalidRequestError,
    Load,
    PromptTokens,
    StepStats,
)

NO_TOKEN = (
    "No token could be sampled: the request's constraints ban them all, or the logits are not "
    "finite. Loosen the constraints, or check the adapter's scale and --dtype."
)


class StepRunner(Protocol):
    @property
    def overlaps(self) -> bool:
        """True if `forward` and `sample` return while the device is still working."""

    def forward(self, batch: ScheduledBatch) -> None: ...

    def sample(self, batch: ScheduledBatch) -> Callable[[], StepOutput]:
        """Launch sampling, and return a function that waits for the device and reads the result.

        The core calls this once the previous step's tokens are known, since logits processors
        need them.
        """


@dataclass(slots=True)
class _Arrival:
    """A request that cannot be scheduled until its adapter is read and its grammar compiled."""

    seq_group: SequenceGroup
    adapter: CachedAdapter | None
    grammar: Future[Any] | None


@dataclass(slots=True)
class _Preload:
    """A command to load or pin an adapter, which has not been answered yet."""

    command: messages.LoadAdapter
    adapter: CachedAdapter
    arrived: float
    leased: bool = False


@dataclass(slots=True)
class _InFlight:
    """A step that has been launched, and whose tokens the host has not read yet."""

    batch: ScheduledBatch
    adapters: set[CachedAdapter]
    wait: Callable[[], StepOutput]


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        adapters: AdapterCache,
        runner: StepRunner,
        compile_grammar: Callable[[Grammar], Future[Any]],
        eos_token_ids: tuple[int, ...],
        clock: Callable[[], float],
    ) -> None:
        self.polling = False
        """True while a host-to-device copy runs. Its end sends no signal, so the worker polls."""
        self._scheduler = scheduler
        self._adapters = adapters
        self._runner = runner
        self._compile_grammar = compile_grammar
        self._eos = frozenset(eos_token_ids)
        self._clock = clock
        self._seq_groups: dict[int, SequenceGroup] = {}
        self._arrivals: dict[int, _Arrival] = {}
        self._preloads: list[_Preload] = []
        self._in_flight: _InFlight | None = None
        self._frame = Frame()

    def handle(self, command: messages.Command) -> None:
        match command:
            case messages.Submit():
                self._submit(command)
            case messages.Stop() if seq_group := self._seq_groups.get(command.id):
                self._stop(seq_group, command.choice)
            case messages.Cancel() if seq_group := self._seq_groups.get(command.id):
                self._end(seq_group)
            case messages.LoadAdapter():
                entry = self._adapters.want(command.adapter)
                self._preloads.append(_Preload(command, entry, self._clock()))
            case messages.UnloadAdapter():
                self._adapters.retire(command.version)

    def step(self) -> bool:
        """Launch the next step and read the previous one. Return False if there was no work."""
        now = self._clock()
        self._adapters.begin_step(now)
        waiting = len(self._preloads) + len(self._arrivals)
        self._preloads = [preload for preload in self._preloads if not self._preload(preload)]
        for arrival in list(self._arrivals.values()):
            self._prepare(arrival)
        advanced = waiting != len(self._preloads) + len(self._arrivals)

        batch = self._scheduler.schedule()
        self.polling = "adapter_loading" in batch.blocked
        if any(arrival.adapter for arrival in self._arrivals.values()):
            batch.blocked.add("adapter_memory" if self._adapters.host_full else "adapter_loading")
        if not batch.chunks:
            return self._commit() or advanced or "kv_cache" in batch.blocked

        held = {adapter for chunk in batch.chunks if (adapter := chunk.sequence.seq_group.adapter)}
        for adapter in held:
            self._adapters.hold(adapter)
        self._account(batch, now)
        self._runner.forward(batch)
        self._commit()
        self._in_flight = _InFlight(batch, held, self._runner.sample(batch))
        if not self._runner.overlaps:
            self._commit()
        return True

    def take_frame(self) -> Frame:
        frame, self._frame = self._frame, Frame()
        adapters, pool = self._adapters, self._scheduler.pool
        frame.events += adapters.events
        frame.residents, adapters.events, adapters.changes = adapters.changes, [], {}
        running = len({sequence.seq_group for sequence in self._scheduler.running})
        usage = 1 - pool.free / pool.pages
        frame.load = Load(
            running,
            len(self._seq_groups) - running,
            usage,
            adapters.device.used,
            adapters.host.used,
        )
        return frame

    def _submit(self, command: messages.Submit) -> None:
        request, sampling = command.request, command.request.sampling
        # A grammar ends its text with an end token, whether or not those are otherwise ignored.
        stops = sampling.stop_token_ids | self._eos if sampling.guide else sampling.stop_token_ids
        seq_group = self._seq_groups[command.id] = SequenceGroup(
            command.id, request, self._clock(), stops
        )
        adapter = self._adapters.want(request.adapter) if request.adapter else None
        if adapter:
            seq_group.adapter_source = adapter.tier
            self._adapters.count_arrival(adapter)
        grammar = self._compile_grammar(sampling.guide) if sampling.guide else None
        self._arrivals[seq_group.id] = _Arrival(seq_group, adapter, grammar)

    def _prepare(self, arrival: _Arrival) -> None:
        seq_group = arrival.seq_group
        try:
            if arrival.adapter and self._adapters.lease(arrival.adapter, seq_group.arrived):
                seq_group.adapter, arrival.adapter = arrival.adapter, None
            if arrival.grammar and arrival.grammar.done():
                seq_group.grammar, arrival.grammar = arrival.grammar.result(), None
        except LoraplexError as error:
            return self._refuse(seq_group, error)
        if not arrival.adapter and not arrival.grammar:
            del self._arrivals[seq_group.id]
            self._enqueue(seq_group)

    def _enqueue(self, seq_group: SequenceGroup) -> None:
        request = seq_group.request
        identity = (seq_group.adapter and seq_group.adapter.info.content_hash, request.cache_salt)
        root = blake2b(ascii(identity).encode(), digest_size=16).digest()
        for index, prompt in enumerate(request.prompts):
            leader, *forks = choices = [
                Sequence(seq_group, choice, seed, prompt, root)
                for choice, seed in enumerate(request.seeds, index * len(request.seeds))
            ]
            leader.forks = forks
            for sequence in choices:
                sequence.prompt_logprobs = leader.prompt_logprobs
                seq_group.live[sequence.choice] = sequence
            self._scheduler.waiting.append(leader)

    def _preload(self, preload: _Preload) -> bool:
        """Advance a load command, and return True once it has been answered."""
        adapters, entry, command = self._adapters, preload.adapter, preload.command
        try:
            preload.leased = preload.leased or adapters.lease(entry, preload.arrived)
            if not preload.leased:
                return False
            adapters.check_fits(entry)
            if command.pinned and not entry.retired:
                if not adapters.pin(entry, preload.arrived):
                    return False
                self._refuse_crowded_out()
            self._frame.loaded.append((command.id, entry.info))
        except AdapterError as error:
            self._frame.refused.append((command.id, Refusal.of(error)))
        if preload.leased:
            adapters.end_lease(entry)
        else:
            adapters.give_up(entry)
        return True

    def _refuse_crowded_out(self) -> None:
        """Refuse the waiting requests whose adapters no longer fit beside the pinned ones."""
        for seq_group in list(self._seq_groups.values()):
            try:
                if seq_group.adapter:
                    self._adapters.check_fits(seq_group.adapter)
            except AdapterError as error:
                self._refuse(seq_group, error)

    def _account(self, batch: ScheduledBatch, now: float) -> None:
        seq_groups = {chunk.sequence.seq_group for chunk in batch.chunks}
        for seq_group in seq_groups:
            if seq_group.started is None:
                seq_group.started = now
            seq_group.steps += 1
            seq_group.batch_size_sum += len(seq_groups)
            seq_group.max_batch_size = max(seq_group.max_batch_size, len(seq_groups))

    def _commit(self) -> bool:
        """Read the tokens of the step in flight. Return False if there is no such step."""
        if self._in_flight is None:
            return False
        step, self._in_flight = self._in_flight, None
        batch, output = step.batch, step.wait()
        for sequence, logprobs in output.prompt_logprobs.items():
            sequence.prompt_logprobs.extend(logprobs)
        for sequence, token in zip(batch.sampled_seqs(), output.tokens, strict=True):
            sequence.num_pending_tokens -= 1
            if not sequence.finished:
                self._emit(sequence, token, output)
        for adapter in step.adapters:
            self._adapters.release(adapter)
        self._frame.events += _step_events(batch, output.seconds)
        return True

    def _emit(self, sequence: Sequence, token: int, output: StepOutput) -> None:
        seq_group, sampling = sequence.seq_group, sequence.sampling
        if token < 0 or sequence in output.errors:
            return self._refuse(
                seq_group, InvalidRequestError(output.errors.get(sequence, NO_TOKEN))
            )
        first = not sequence.output
        tokens = [token] if sampling.max_tokens else []
        sequence.output += tokens
        reason: FinishReason | None = None
        if sequence.choice in seq_group.stopped or (tokens and token in seq_group.stop_token_ids):
            reason = "stop"
        elif len(sequence.output) >= sampling.max_tokens:
            reason = "length"
        logprobs = None
        if sampling.logprobs is not None:
            logprobs = [output.logprobs[sequence]] if tokens else []
        prompt_logprobs = None
        if first and sampling.prompt_logprobs:
            prompt_logprobs = sequence.prompt_logprobs
        self._frame.deltas.append(
            (seq_group.id, Delta(sequence.choice, tokens, reason, logprobs, prompt_logprobs))
        )
        if reason:
            self._finish(sequence)

    def _stop(self, seq_group: SequenceGroup, choice: int) -> None:
        # A choice without a token may be running the prefill for the other choices, so it ends
        # only with its first token.
        seq_group.stopped.add(choice)
        if (sequence := seq_group.live.get(choice)) and sequence.output:
            logprobs = None if sequence.sampling.logprobs is None else list[Any]()
            self._frame.deltas.append((seq_group.id, Delta(choice, [], "stop", logprobs)))
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        seq_group = sequence.seq_group
        if len(seq_group.live) > 1:
            self._scheduler.remove(seq_group.live.pop(sequence.choice))
        else:
            self._frame.finished.append((seq_group.id, seq_group.summary()))
            self._end(seq_group)

    def _refuse(self, seq_group: SequenceGroup, error: LoraplexError) -> None:
        self._frame.refused.append((seq_group.id, Refusal.of(error)))
        self._end(seq_group)

    def _end(self, seq_group: SequenceGroup) -> None:
        """Release all that a request holds. Every request ends here, exactly once."""
        del self._seq_groups[seq_group.id]
        if arrival := self._arrivals.pop(seq_group.id, None):
            if arrival.adapter:
                self._adapters.give_up(arrival.adapter)
            if arrival.grammar:
                arrival.grammar.cancel()
        while seq_group.live:
            self._scheduler.remove(seq_group.live.popitem()[1])
        if seq_group.adapter:
            self._adapters.end_lease(seq_group.adapter)


def _step_events(batch: ScheduledBatch, seconds: float) -> list[StepStats | PromptTokens]:
    seq_groups = {chunk.sequence.seq_group for chunk in batch.chunks}
    names = Counter(
        seq_group.request.adapter.name if seq_group.request.adapter else ""
        for seq_group in seq_groups
    )
    step = StepStats(
        requests=len(seq_groups),
        sequences=len(batch.chunks),
        tokens=batch.tokens,
        seconds=seconds,
        adapters=dict(names),
        blocked=tuple(batch.blocked),
    )
    if not batch.computed_prompt:
        return [step]
    return [step, PromptTokens(batch.computed_prompt, batch.cached_prompt, batch.shared_prompt)]
