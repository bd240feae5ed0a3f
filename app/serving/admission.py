"""This module enforces the queue's limits, and times each request from admission to its end.

A request is queued until its first token. A full engine starts newcomers by pausing others, so the
requests that it has no room to run at once count as waiting too. The counts are kept here and not
by the engine, so that they are exact within a burst and mean the same on every engine.
"""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from adapters.sources.folders import printable
from app.errors import ApiError
from app.generation.job import RequestHead
from app.observability.metrics import Metrics, Outcome
from app.observability.remedies import QueueLimit, queue_message
from app.serving.lifecycle import Lifecycle
from app.serving.names import without_base
from app.serving.tenant import OPERATOR, Tenant
from app.settings import Settings
from engines.protocol import Summary


class Ticket:
    """A ticket records one admitted request's timings and counts, for metrics and the log."""

    def __init__(
        self,
        model: str,
        tenant: Tenant,
        choices: int,
        arrived: float,
        metrics: Metrics,
        admission: "Admission",
    ) -> None:
        self.model = model
        self.tenant = tenant
        self.arrived = arrived
        self.admitted = time.perf_counter()
        self.outcome: Outcome | None = None
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.summary: Summary | None = None
        self.first_token_seconds: float | None = None
        self._choices = choices
        self._metrics = metrics
        self._admission = admission
        self._first = self._last = 0.0
        self._later_batches = self._later_tokens = 0

    def on_prompt(self, count: int) -> None:
        """Record that the engine has read the prompts, which have this many tokens in all."""
        if count > self.prompt_tokens:
            self._metrics.usage.add_tokens(self.model, prompt=count - self.prompt_tokens)
            self.prompt_tokens = count

    def on_tokens(self, count: int) -> None:
        """Record a batch of new tokens. The first batch takes the request out of the queue."""
        self._last = self._admission.active_at = time.perf_counter()
        self._metrics.usage.add_tokens(self.model, completion=count)
        if self.first_token_seconds is not None:
            self._later_batches += 1
            self._later_tokens += count
        elif self.outcome is None:
            self._first = self._last
            self.first_token_seconds = self._first - self.arrived
            self._metrics.time_to_first_token.observe(self.first_token_seconds)
            self._metrics.time_wait(self.model, self.first_token_seconds)
            self._admission.dequeue(self)

    def finish(
        self,
        outcome: Outcome,
        *,
        prompt_tokens: int = 0,
        completion_tokens: int = 0,
        summary: Summary | None = None,
    ) -> None:
        """Record how the request ended, and free its place in the queue. Later calls do nothing."""
        if self.outcome is not None:
            return
        self.outcome, self.summary = outcome, summary
        self.on_prompt(prompt_tokens)
        self.completion_tokens = completion_tokens
        metrics, seconds = self._metrics, time.perf_counter() - self.arrived
        self._admission.release(self)
        if self.first_token_seconds is None:
            self._admission.dequeue(self)
            # Without this, a model whose clients all give up would seem never to wait.
            if outcome in ("ok", "cancelled"):
                metrics.time_wait(self.model, seconds)
        metrics.count_request(self.model, outcome, prompt_tokens, completion_tokens)
        if self.tenant is not OPERATOR:
            metrics.count_tenant_tokens(self.tenant.name, prompt_tokens, completion_tokens)
        if outcome == "ok":
            metrics.time_request(self.model, seconds)
        elif outcome == "refused":
            metrics.count_refusal(self.model, "invalid")
        if summary and summary.queue_ms is not None:
            metrics.queue.observe(summary.queue_ms / 1000)
        if self._later_tokens:
            # Batches merge when the reader lags and choices may end early, so each term can only
            # undercount the tokens of the longest choice.
            tokens = max(self._later_batches, self._later_tokens / self._choices)
            metrics.time_per_output_token.observe((self._last - self._first) / tokens)


@dataclass
class _Load:
    """These count the unfinished requests of one tenant, in all or for one model."""

    queued: int = 0
    in_flight: int = 0


class Admission:
    """Admission refuses a request if the queue is full, or its tenant's or adapter's share is."""

    def __init__(
        self, settings: Settings, metrics: Metrics, lifecycle: Lifecycle, max_running: int
    ) -> None:
        """`max_running` is the most requests that the engine can have in one pass."""
        self.max_queue = settings.max_queue
        self.max_queue_per_adapter = settings.max_queue_per_adapter or (self.max_queue + 1) // 2
        self.queue: dict[Ticket, None] = {}
        """These tickets await their first token. The one admitted first comes first."""
        self.queued_by_adapter: Counter[str] = Counter()
        """An adapter with no queued request has no entry here."""
        self.in_flight = 0
        """This counts the unfinished tickets, queued or not."""
        self.in_flight_by_model: Counter[str] = Counter()
        self.active_at = 0.0
        """This is the `time.perf_counter()` at which a token last came, or an idle spell ended."""
        # The keys are a tenant's name and a model, or None for all its models together.
        self._loads: dict[tuple[str, str | None], _Load] = {}
        self._base_names = settings.base_names
        self._max_running = max_running
        self._metrics = metrics
        self._lifecycle = lifecycle

    @property
    def queued(self) -> int:
        return len(self.queue)

    @property
    def waiting(self) -> int:
        """Return how many requests wait, for their first token or for their turn."""
        return max(self.queued, self.in_flight - self._max_running)

    def in_flight_for(self, tenant: Tenant, model: str | None = None) -> int:
        """Return how many of a tenant's requests are unfinished, for one model or for all."""
        return self._loads.get((tenant.name, model), _Load()).in_flight

    def admit(
        self,
        model: str,
        *,
        arrived: float,
        adapter: bool,
        choices: int = 1,
        tenant: Tenant = OPERATOR,
    ) -> Ticket:
        """Take a place in the queue, or raise a 429 or 503.

        `arrived` is the request's `time.perf_counter()`, and `choices` counts over all prompts. The
        caller must finish the ticket.
        """
        # A request that came in before the server began stopping is still served.
        if self._lifecycle.state == "failed" and (failure := self._lifecycle.refusal()):
            self._metrics.count_request(model, "error")
            raise failure
        if tenant is not OPERATOR:
            self._check_tenant(tenant, model)
        if self.waiting >= self.max_queue:
            # The number would tell a tenant about the others.
            count = f": {self.waiting} waiting" if tenant is OPERATOR else ""
            raise self._refuse(model, "queue", f"The queue is full{count}")
        if adapter and (waiting := self._waiting_for(tenant, model)) >= self.max_queue_per_adapter:
            cause = f"The queue for {model!r} is full: {waiting} waiting"
            raise self._refuse(model, "adapter_queue", cause)

        ticket = Ticket(model, tenant, choices, arrived, self._metrics, self)
        self._count(ticket, queued=1, in_flight=1)
        if not self.in_flight:
            self.active_at = ticket.admitted
        self.in_flight += 1
        self.in_flight_by_model[model] += 1
        self.queue[ticket] = None
        if adapter:
            if model not in self.queued_by_adapter:
                self._metrics.gauges.note_adapter_change()
            self.queued_by_adapter[model] += 1
        return ticket

    def count_unusable(self, head: RequestHead) -> None:
        """Count a request that was refused before admission because its adapter is unusable."""
        # Such a folder's name may not be text, which would break every later scrape.
        name = printable(head.lora or without_base(head.model or "", self._base_names))
        self._metrics.count_request(name, "refused")
        self._metrics.count_refusal(name, "invalid")

    def dequeue(self, ticket: Ticket) -> None:
        """Give up a ticket's place in the queue. The ticket calls this once."""
        del self.queue[ticket]
        self._count(ticket, queued=-1)
        if ticket.model in self.queued_by_adapter:
            self.queued_by_adapter[ticket.model] -= 1
            if not self.queued_by_adapter[ticket.model]:
                del self.queued_by_adapter[ticket.model]
                self._metrics.gauges.note_adapter_change()

    def release(self, ticket: Ticket) -> None:
        """Stop counting a ticket as in flight. The ticket calls this once."""
        self.in_flight -= 1
        self._count(ticket, in_flight=-1)
        self.in_flight_by_model[ticket.model] -= 1
        if not self.in_flight_by_model[ticket.model]:
            del self.in_flight_by_model[ticket.model]

    def _check_tenant(self, tenant: Tenant, model: str) -> None:
        """Hold a tenant to `max_requests`, or without that to half of the queue."""
        if tenant.max_requests is None:
            if (waiting := self._waiting_for(tenant)) >= (self.max_queue + 1) // 2:
                cause = f"Your half of the queue is full: {waiting} waiting"
                raise self._refuse(model, "queue", cause)
        elif self.in_flight_for(tenant) >= tenant.max_requests:
            cause = f"Tenant {tenant.name!r} may have {tenant.max_requests} in flight at once"
            raise self._refuse(model, "max_requests", cause)

    def _waiting_for(self, tenant: Tenant, model: str | None = None) -> int:
        load = self._loads.get((tenant.name, model), _Load())
        return max(load.queued, load.in_flight - self._max_running)

    def _count(self, ticket: Ticket, *, queued: int = 0, in_flight: int = 0) -> None:
        for key in (ticket.tenant.name, None), (ticket.tenant.name, ticket.model):
            load = self._loads.setdefault(key, _Load())
            load.queued += queued
            load.in_flight += in_flight
            if not (load.queued or load.in_flight):
                del self._loads[key]

    def _refuse(
        self, model: str, limit: Literal[QueueLimit, "max_requests"], cause: str
    ) -> ApiError:
        self._metrics.count_request(model, "refused")
        self._metrics.count_refusal(model, limit)
        if limit == "max_requests":
            message = f"{cause} (max_requests). Retry when one of its requests has ended."
        else:
            message = queue_message(cause, limit)
        return ApiError(
            message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"}
        )
