"""This is the one table of the limits that hold requests back, and of what lifts each.

The dashboard and `loraplex doctor` read it. Tests hold the alerts and the manual to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

QueueLimit = Literal["queue", "adapter_queue"]
"""These limits refuse a request with a 429. The engine's own limits only make it wait."""

BINDING = 0.15
"""A limit is reported only if it kept a request waiting in at least this share of the passes."""


@dataclass(frozen=True)
class Remedy:
    limit: str
    """This is the limit's name for people."""
    action: str
    setting: str | None = None
    """This setting holds the limit's present value."""
    unit: str = ""
    value: str | None = None
    """`remedy_for` fills this in, if the server reports the setting."""

    @property
    def title(self) -> str:
        """Return the limit's name, with its present value if that is known."""
        return f"{self.limit}, now {self.value}{self.unit}" if self.value else self.limit

    def __str__(self) -> str:
        return f"The limit is {self.title}: {self.action}."


REMEDIES = {
    "sequences": Remedy("sequences per pass", "raise --max-num-seqs", "max_num_seqs"),
    "tokens": Remedy("tokens per pass", "raise --max-num-batched-tokens", "max_num_batched_tokens"),
    "kv_cache": Remedy(
        "the KV cache",
        "raise --kv-cache-memory or --gpu-memory-utilization",
        "kv_cache_tokens",
        " tokens",
    ),
    "adapter_memory": Remedy(
        "room for adapters",
        "raise --adapter-memory, --adapter-host-memory or --max-loras, whichever is full",
    ),
    "adapter_loading": Remedy(
        "loading adapters", "raise --adapter-host-memory, or --pin the adapters that must stay warm"
    ),
    "queue": Remedy("the queue", "raise --max-queue, or add a replica", "max_queue"),
    "adapter_queue": Remedy(
        "one adapter's queue",
        "raise --max-queue-per-adapter, which is half of --max-queue unless it is set",
        "max_queue_per_adapter",
    ),
}
"""The keys are the values of the label `reason` in the metrics."""

# The doctor knows a 429 by its ending, so these stay as they were released.
_QUEUE_ENDINGS: dict[QueueLimit, str] = {
    "queue": " (--max-queue). Retry shortly.",
    "adapter_queue": " (--max-queue-per-adapter). Retry shortly.",
}

_MAX_LORAS = Remedy("adapters on the device", "raise --max-loras, or leave it out", "max_loras")


def remedy_for(reason: str, settings: Mapping[str, object], *, places_full: bool = False) -> Remedy:
    """Return a limit's remedy with its present value, and without flags that would not help.

    `settings` has the server's settings by name. `places_full` says that as many adapters are
    wanted on the device as `--max-loras` allows.
    """
    if reason not in REMEDIES:
        # The doctor may be older than the server.
        return Remedy(reason, "see /dashboard")
    remedy = REMEDIES[reason]
    if reason == "kv_cache" and str(settings.get("device")).startswith("cpu"):
        remedy = replace(remedy, action="raise --kv-cache-memory")
    elif reason == "adapter_memory" and places_full:
        remedy = _MAX_LORAS
    elif reason == "adapter_memory" and not settings.get("max_loras"):
        action = "raise --adapter-memory or --adapter-host-memory, whichever is full"
        remedy = replace(remedy, action=action)
    if remedy.setting and (value := settings.get(remedy.setting)):
        remedy = replace(remedy, value=str(value))
    return remedy


def queue_message(cause: str, limit: QueueLimit) -> str:
    """Return the message of a 429, which names the limit's flag."""
    return cause + _QUEUE_ENDINGS[limit]


def queue_limit_in(message: str) -> QueueLimit | None:
    """Return the limit that the message of a 429 names, or None for any other message."""
    for limit, ending in _QUEUE_ENDINGS.items():
        if message.endswith(ending):
            return limit
    return None
