"""This module describes one model for the dashboard: its state, its share, wait and refusals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from adapters.sources.folders import printable
from app.observability.usage import Usage
from app.serving.entry import RegistryEntry
from app.serving.service import Service
from engines.protocol import Resident

Status = Literal["base", "device", "host", "disk", "unread", "copying", "unusable", "unloaded"]


@dataclass(frozen=True)
class ModelRow:
    name: str
    status: Status
    error: str | None
    pinned: bool
    usage: Usage
    """This covers the last minute."""
    share: float
    """This is the model's share of all prompt and completion tokens in that minute."""
    in_flight: int
    queued: int
    oldest_wait: float
    """The request that has been queued longest has waited this many seconds so far."""


def describe_model(
    service: Service,
    name: str,
    entry: RegistryEntry | None,
    residents: Mapping[str, Resident],
    waits: list[float],
) -> ModelRow:
    """Return a row. `entry` is None for the base model, and `waits` are its queued requests'."""
    status = status_of(entry, residents) if entry else "base"
    error = None
    if entry and entry.error and status == "unusable":
        error = entry.error.encode(errors="backslashreplace").decode()
    # A folder that has the base model's name is unusable, and the requests are not its own.
    if entry and name == service.registry.base_name:
        return ModelRow(name, status, error, False, Usage(), 0.0, 0, 0, 0.0)
    name = printable(name)
    usage = service.metrics.usage.of(name)
    return ModelRow(
        name=name,
        status=status,
        error=error,
        pinned=bool(entry and entry.pinned),
        usage=usage,
        share=usage.tokens / max(1, service.metrics.usage.total_tokens()),
        in_flight=service.admission.in_flight_by_model[name],
        queued=len(waits),
        oldest_wait=max(waits, default=0.0),
    )


def status_of(entry: RegistryEntry, residents: Mapping[str, Resident]) -> Status:
    """Return where an adapter is, or why it cannot be used."""
    if entry.unloaded:
        return "unloaded"
    if entry.ref and (resident := residents.get(entry.ref.version)):
        return resident.tier
    if entry.copying:
        return "copying"
    if entry.error:
        return "unusable"
    return "disk" if entry.info else "unread"
