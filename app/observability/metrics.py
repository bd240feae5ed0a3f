"""This module counts what the server does: since start-up for Prometheus, and lately for the
dashboard. Step figures come from the engine's events.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Literal, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from adapters.identity import MIX
from app.observability.gauges import Gauges
from app.observability.passes import RecentPasses, count_adapters
from app.observability.refusals import RecentRefusals
from app.observability.remedies import QueueLimit, queue_limit_in
from app.observability.usage import RecentUsage
from engines.protocol import (
    AdapterRead,
    CacheEvent,
    Event,
    Limit,
    PromptTokens,
    StepStats,
    UnknownTokens,
)

Outcome = Literal["ok", "cancelled", "refused", "error"]
Refusal = Literal[QueueLimit, "max_requests", "invalid"]

MAX_MODEL_LABELS = 500
GONE_MODELS_KEPT = 16
"""Of the models that no longer exist, this many keep their series: those that were used last."""
OTHER_MODELS = "other"
TIERS = ("device", "host")

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)
_TOKENS = tuple(2**power for power in range(16))
_SHORT = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_WAITS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
# These buckets are few, because each model has its own set of them.
_REQUESTS = (0.05, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_MODEL_WAITS = (0.025, 0.1, 0.25, 1, 5, 30)


class Metrics:
    def __init__(self, base_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.passes = RecentPasses()
        self.usage = RecentUsage()
        self.refusals: defaultdict[QueueLimit | int, RecentRefusals] = defaultdict(RecentRefusals)
        """These are the 429s and 5xx, by the queue limit that caused them or else by status."""
        self._base_name = base_name
        # These models have series of their own. The one that was used last comes last.
        self._models = dict.fromkeys([base_name])
        self._declare_steps()
        self._declare_requests()
        self.gauges = Gauges(self.registry, base_name)
        for outcome in get_args(Outcome):
            self._requests.labels(base_name, outcome)
        for kind in ("prompt", "completion"):
            self._usage.labels(base_name, kind)
        for reason in get_args(Refusal):
            self._refused.labels(base_name, reason)
        for status in (429, 503):
            self._responses.labels(status)
        self._request_seconds.labels(base_name)
        self._wait_seconds.labels(base_name)

    def on_event(self, event: Event) -> None:
        match event:
            case StepStats():
                self.passes.add(event)
                self._step_requests.observe(event.requests)
                self._step_sequences.observe(event.sequences)
                self._step_tokens.observe(event.tokens)
                self._step_seconds.observe(event.seconds)
                if event.adapters is not None:
                    self._step_adapters.observe(count_adapters(event.adapters))
                if event.preempted:
                    self._preemptions.inc(event.preempted)
                for limit in event.blocked:
                    self._blocked[limit].inc()
            case PromptTokens():
                for source, counter in self._prompt_tokens.items():
                    counter.inc(getattr(event, source))
            case CacheEvent():
                self._cache[event.kind][event.tier].inc()
                if event.tier == "device" and event.kind != "hit":
                    self.gauges.note_adapter_change()
            case AdapterRead(error=None):
                self._adapter_load.observe(event.seconds)
                self.gauges.note_adapter_change()
            case AdapterRead():
                self._adapter_failures.inc()
            case UnknownTokens():
                self._unknown_tokens.inc(event.count)

    def count_request(
        self, model: str, outcome: Outcome, prompt_tokens: int = 0, completion_tokens: int = 0
    ) -> None:
        label = self._label(model)
        self._requests.labels(label, outcome).inc()
        self._usage.labels(label, "prompt").inc(prompt_tokens)
        self._usage.labels(label, "completion").inc(completion_tokens)
        if outcome == "error":
            self.usage.add_error(model)

    def declare_tenants(self, names: Iterable[str]) -> None:
        """Start these tenants' series at zero, so that `increase` sees their first tokens."""
        for name in names:
            self.count_tenant_tokens(name, 0, 0)

    def count_tenant_tokens(self, tenant: str, prompt_tokens: int, completion_tokens: int) -> None:
        self._tenant_tokens.labels(tenant, "prompt").inc(prompt_tokens)
        self._tenant_tokens.labels(tenant, "completion").inc(completion_tokens)

    def count_refusal(self, model: str, reason: Refusal) -> None:
        """Count why a request was refused. `count_request` counts the request itself."""
        self._refused.labels(self._label(model), reason).inc()
        self.usage.add_refusal(model, reason)

    def time_wait(self, model: str, seconds: float) -> None:
        self._wait_seconds.labels(self._label(model)).observe(seconds)
        self.usage.add_wait(model, seconds)

    def time_request(self, model: str, seconds: float) -> None:
        self._request_seconds.labels(self._label(model)).observe(seconds)

    def count_response(self, status: int, message: str = "") -> None:
        """Count a response. `message` is its error's, if the server was at fault."""
        self._responses.labels(status).inc()
        if is_servers_fault(status):
            self.refusals[queue_limit_in(message) or status].add(message)

    def cache_counts(self, tier: str) -> dict[str, float]:
        """Return this tier's hits, misses and evictions so far."""
        return {kind: _value(by_tier[tier]) for kind, by_tier in self._cache.items()}

    def forget_models(self, exists: Callable[[str], bool]) -> None:
        """Drop the series of models that are gone. A trainer uses a new name at every step."""
        lasting = (self._base_name, OTHER_MODELS, MIX)
        gone = [model for model in self._models if model not in lasting and not exists(model)]
        for model in gone[:-GONE_MODELS_KEPT]:
            del self._models[model]
            for outcome in get_args(Outcome):
                _remove(self._requests, model, outcome)
            for kind in ("prompt", "completion"):
                _remove(self._usage, model, kind)
            for reason in get_args(Refusal):
                _remove(self._refused, model, reason)
            _remove(self._request_seconds, model)
            _remove(self._wait_seconds, model)

    def _label(self, model: str) -> str:
        """Return the model's label. Models beyond `MAX_MODEL_LABELS` share one."""
        self._models.pop(model, None)
        if len(self._models) < MAX_MODEL_LABELS:
            self._models[model] = None
        return model if model in self._models else OTHER_MODELS

    def _declare_steps(self) -> None:
        histogram, family = self._histogram, self._family
        self._step_requests = histogram(
            "step_requests", "Distinct HTTP requests in each forward pass.", _COUNTS
        )
        self._step_sequences = histogram("step_sequences", "Sequences in each pass.", _COUNTS)
        self._step_adapters = histogram(
            "step_adapters", "Distinct adapters in each pass, the base model aside.", (0, *_COUNTS)
        )
        self._step_tokens = histogram("step_tokens", "Tokens computed by each pass.", _TOKENS)
        self._step_seconds = histogram("step_seconds", "Duration of each pass.", _SHORT)
        self._blocked = family(
            "admission_blocked",
            "Passes in which a request waited, by the limit that held it.",
            "reason",
            get_args(Limit),
        )
        self._preemptions = self._counter(
            "preemptions", "Sequences that gave up their KV pages, to be recomputed later."
        )
        self._prompt_tokens = family(
            "prompt_tokens",
            "Prompt tokens: computed, found in the prefix cache, or shared between choices.",
            "source",
            PromptTokens.__struct_fields__,
        )
        self._cache = {
            kind: family(f"adapter_cache_{name}", text, "tier", TIERS)
            for kind, name, text in (
                ("hit", "hits", "Requests whose adapter was in this tier."),
                ("miss", "misses", "Requests whose adapter was not in this tier."),
                ("eviction", "evictions", "Adapters pushed out of this tier."),
            )
        }
        self._adapter_load = histogram(
            "adapter_load_seconds", "Time to read an adapter from disk.", _WAITS
        )
        self._adapter_failures = self._counter(
            "adapter_load_failures", "Adapters refused when they were read."
        )
        self._unknown_tokens = self._counter(
            "unknown_tokens", "Sampled ids that the tokenizer lacks, which decode to nothing."
        )

    def _declare_requests(self) -> None:
        histogram, counter = self._histogram, self._counter
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", _WAITS
        )
        self.time_per_output_token = histogram(
            "time_per_output_token_seconds", "Each request's mean time between tokens.", _SHORT
        )
        self.queue = histogram("queue_seconds", "A request's wait for its first pass.", _WAITS)
        self._requests = counter("requests", "Generation requests that ended.", "model", "outcome")
        self._usage = counter("usage_tokens", "Tokens as in `usage`.", "model", "kind")
        self._tenant_tokens = counter(
            "tenant_tokens", "Tokens as in `usage`, cancelled requests included.", "tenant", "kind"
        )
        self._request_seconds = histogram(
            "request_seconds", "Duration of each successful request.", _REQUESTS, "model"
        )
        self._refused = counter(
            "requests_refused", "Refused generation requests, by cause.", "model", "reason"
        )
        self._wait_seconds = histogram(
            "wait_seconds",
            "From a request's arrival to its first token, or to its client's leaving before one.",
            _MODEL_WAITS,
            "model",
        )
        self._responses = counter("http_responses", "Responses, probes aside.", "status")

    def _histogram(self, name: str, text: str, buckets: Sequence[float], *labels: str) -> Histogram:
        return Histogram(f"loraplex_{name}", text, labels, buckets=buckets, registry=self.registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"loraplex_{name}", text, labels, registry=self.registry)

    def _family(
        self, name: str, text: str, label: str, values: Iterable[str]
    ) -> dict[str, Counter]:
        """Create a counter with all its series at zero, so that `rate` sees the first event."""
        counter = self._counter(name, text, label)
        return {value: counter.labels(value) for value in values}


def is_servers_fault(status: int) -> bool:
    """Return whether a status says that the server could not serve a request that may be good."""
    return status == 429 or status >= 500


def _remove(metric: Counter | Histogram, *labels: str) -> None:
    # Older releases of prometheus_client raise for a series that was never used.
    with suppress(KeyError):
        metric.remove(*labels)


def _value(counter: Counter) -> float:
    return next(iter(counter.collect())).samples[0].value
