"""The engine core: it takes commands, runs one step at a time, and reports each in a frame.

It knows the device only through `StepRunner`, so the tests can run it without a model.
"""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from adapters.errors import AdapterError, LoraplexError
from engines.native.process import messages
from engines.native.process.messages import Frame, Refusal
from engines.native.scheduling.adapter_cache import AdapterCache
from engines.native.scheduling.cached_adapter import CachedAdapter
from engines.native.scheduling.scheduler import Scheduler
from engines.native.scheduling.sequence import ScheduledBatch, Sequence, SequenceGroup, StepOutput
from engines.native.scheduling.tasks import wrong_task
from engines.native.scheduling.token_check import token_without_row
from engines.packed_logprobs import PackedLogprobs
from engines.protocol import (
    Delta,
    FinishReason,
    Grammar,
    InvalidRequestError,
    Load,
    Logprobs,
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
class _InFlight:
    """A step that has been launched, and whose tokens the host has not read yet."""

    batch: ScheduledBatch
    requests_by_adapter: dict[str, int]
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
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called, from any thread, when a step would find something new to do."""
        self._scheduler = scheduler
        self._adapters = adapters
        self._runner = runner
        self._compile_grammar = compile_grammar
        self._eos = frozenset(eos_token_ids)
        self._clock = clock
        self._wake = wake
        self._seq_groups: dict[int, SequenceGroup] = {}
        self._running: set[SequenceGroup] = set()
        self._loads: dict[int, CachedAdapter] = {}
        self._compiling: dict[int, Future[Any]] = {}
        self._compiled: deque[int] = deque()  # The compiler's threads append to this.
        self._in_flight: _InFlight | None = None
        self._frame = Frame()

    @property
    def polling(self) -> bool:
        """True while a host-to-device copy runs. Its end sends no signal, so the worker polls."""
        return bool(self._adapters.uploading)

    def handle(self, command: messages.Command) -> None:
        match command:
            case messages.Submit():
                self._submit(command)
            case messages.Stop() if seq_group := self._seq_groups.get(command.id):
                self._stop(seq_group, command.choice)
            case messages.Cancel() if seq_group := self._seq_groups.get(command.id):
                self._end(seq_group)
            case messages.LoadAdapter():
                self._load(command)
            case messages.UnloadAdapter():
                self._adapters.retire(command.version)

    def step(self) -> bool:
        """Launch the next step and read the previous one. Return False if there was no work."""
        now = self._clock()
        waiting = len(self._loads) + len(self._seq_groups)
        self._advance_grammars()
        self._advance_adapters(now)
        # A refusal or an answered load can free the room that another adapter waits for.
        advanced = waiting != len(self._loads) + len(self._seq_groups)

        batch = self._scheduler.schedule()
        batch.blocked |= self._adapters.blocked
        self._running = {chunk.sequence.seq_group for chunk in batch.chunks}
        if not batch.chunks:
            return self._commit() or advanced or self._scheduler.has_work

        held = {seq_group.adapter for seq_group in self._running if seq_group.adapter}
        for adapter in held:
            self._adapters.hold(adapter)
        requests_by_adapter = self._account(now)
        self._runner.forward(batch)
        self._commit()
        self._in_flight = _InFlight(batch, requests_by_adapter, held, self._runner.sample(batch))
        if not self._runner.overlaps:
            self._commit()
        return True

    def take_frame(self) -> Frame:
        frame, self._frame = self._frame, Frame()
        adapters, pool = self._adapters, self._scheduler.pool
        frame.events += adapters.events
        frame.residents, adapters.events, adapters.changes = adapters.changes, [], {}
        running = len(self._running)
        usage = 1 - pool.free / pool.pages
        frame.load = Load(
            running,
            len(self._seq_groups) - running,
            usage,
            adapters.device.lru.used,
            adapters.host.lru.used,
            self._scheduler.state_usage,
        )
        frame.preparing = bool(adapters.reads.running or self._compiling)
        return frame

    def _submit(self, command: messages.Submit) -> None:
        request, sampling = command.request, command.request.sampling
        # A grammar ends its text with an end token, whether or not those are otherwise ignored.
        stops = sampling.stop_token_ids | self._eos if sampling.guide else sampling.stop_token_ids
        name = request.adapter.name if request.adapter else ""
        owners = request.tenant, request.priority, name, command.id
        seq_group = SequenceGroup(command.id, request, self._clock(), stops, owners)
        self._seq_groups[command.id] = seq_group
        if request.adapter:
            try:
                adapter = self._adapters.add_request(request.adapter, command.id, self._clock())
            except AdapterError as error:
                return self._refuse(seq_group, error)
            seq_group.adapter, seq_group.adapter_source = adapter, adapter.tier
        if sampling.guide:
            self._compiling[command.id] = self._compile_grammar(sampling.guide)
            self._compiling[command.id].add_done_callback(lambda _: self._on_compiled(command.id))
        self._update(seq_group)

    def _on_compiled(self, key: int) -> None:
        self._compiled.append(key)
        self._wake()

    def _advance_grammars(self) -> None:
        while self._compiled:
            key = self._compiled.popleft()
            if grammar := self._compiling.pop(key, None):
                seq_group = self._seq_groups[key]
                try:
                    seq_group.grammar = grammar.result()
                except LoraplexError as error:
                    self._refuse(seq_group, error)
                else:
                    self._update(seq_group)

    def _advance_adapters(self, now: float) -> None:
        adapters = self._adapters
        for entry, error in adapters.advance(now):
            for key in list(entry.requests):
                self._refuse(self._seq_groups[key], error)
            for key in list(entry.loads):
                self._end_load(key, error)
        for key, entry in list(self._loads.items()):
            pins = entry.loads[key] and not entry.retired
            try:
                if entry.weights and (not pins or adapters.pin(entry)):
                    self._end_load(key, None)
            except AdapterError as error:
                self._end_load(key, error)
        switched, adapters.switched = adapters.switched, {}
        for entry in switched:
            for key in list(entry.requests):
                self._update(self._seq_groups[key])

    def _update(self, seq_group: SequenceGroup) -> None:
        """Let a request run if its adapter and its grammar are ready, and pause it if not."""
        adapter = seq_group.adapter
        if seq_group.id in self._compiling or (adapter and not adapter.ready):
            self._scheduler.pause(seq_group)
        elif reason := wrong_task(seq_group.request, adapter.info if adapter else None):
            self._refuse(seq_group, InvalidRequestError(reason))
        elif reason := token_without_row(seq_group):
            self._refuse(seq_group, AdapterError(reason))
        elif seq_group.paused:
            if not seq_group.live:
                seq_group.add_sequences()
            self._scheduler.resume(seq_group)

    def _load(self, command: messages.LoadAdapter) -> None:
        try:
            self._loads[command.id] = self._adapters.add_load(
                command.adapter, command.id, self._clock(), pinned=command.pinned
            )
        except AdapterError as error:
            self._frame.refused.append((command.id, Refusal.of(error)))

    def _end_load(self, key: int, error: AdapterError | None) -> None:
        entry = self._loads.pop(key)
        if error:
            self._frame.refused.append((key, Refusal.of(error)))
        else:
            self._frame.loaded.append((key, entry.info))
        self._adapters.let_go(entry, key)

    def _account(self, now: float) -> dict[str, int]:
        """Count a step for each running request. Return how many of those each adapter has.

        A tenant's request counts only that tenant's requests as its company.
        """
        everyone = len(self._running)
        by_tenant: Counter[str] | None = None
        requests: dict[str, int] = {}
        for seq_group in self._running:
            tenant, _, name, _ = seq_group.owners
            size = everyone
            if tenant:
                by_tenant = by_tenant or Counter(group.owners[0] for group in self._running)
                size = by_tenant[tenant]
            if seq_group.started is None:
                seq_group.started = now
            seq_group.steps += 1
            seq_group.batch_size_sum += size
            if size > seq_group.max_batch_size:
                seq_group.max_batch_size = size
            requests[name] = requests.get(name, 0) + 1
        return requests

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
        self._frame.events += _step_events(batch, step.requests_by_adapter, output.seconds)
        return True

    def _emit(self, sequence: Sequence, token: int, output: StepOutput) -> None:
        seq_group, sampling = sequence.seq_group, sequence.sampling
        if token < 0 or sequence in output.errors:
            return self._refuse(
                seq_group, InvalidRequestError(output.errors.get(sequence, NO_TOKEN))
            )
        if seq_group.adapter and seq_group.adapter.ready:
            seq_group.adapter.owed_token = False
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
        prompt_logprobs: PackedLogprobs | list[Logprobs] | None = None
        if first and sampling.prompt_logprobs:
            packed = sequence.prompt_logprobs
            prompt_logprobs = packed if seq_group.request.lazy_logprobs else list(packed)
        class_logits = output.class_logits.get(sequence)
        delta = Delta(sequence.choice, tokens, reason, logprobs, prompt_logprobs, class_logits)
        self._frame.deltas.append((seq_group.id, delta))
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
        self._running.discard(seq_group)
        if grammar := self._compiling.pop(seq_group.id, None):
            grammar.cancel()
        self._scheduler.pause(seq_group)
        while seq_group.live:
            self._scheduler.remove(seq_group.live.popitem()[1])
        if seq_group.adapter:
            self._adapters.let_go(seq_group.adapter, seq_group.id)


def _step_events(
    batch: ScheduledBatch, requests_by_adapter: dict[str, int], seconds: float
) -> list[StepStats | PromptTokens]:
    step = StepStats(
        requests=sum(requests_by_adapter.values()),
        sequences=len({chunk.sequence for chunk in batch.chunks}),
        tokens=batch.tokens,
        seconds=seconds,
        adapters=requests_by_adapter,
        blocked=tuple(batch.blocked),
        preempted=batch.preempted,
    )
    if not batch.computed_prompt:
        return [step]
    return [step, PromptTokens(batch.computed_prompt, batch.cached_prompt, batch.shared_prompt)]
