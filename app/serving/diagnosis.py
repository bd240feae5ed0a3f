"""This module tells the dashboard what the server is doing, and what has limited it lately.

The engine's gauges are only as fresh as its last finished pass. So whether there is work is taken
from the front end, which knows every request in flight.
"""

import time
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import asdict

from app.observability.remedies import Remedy, remedy_for
from app.serving.service import Service

SILENCE_SECONDS = 3.0
"""An engine that has work and reports nothing for this long is pointed out."""
LIMITS_KEPT_SECONDS = 60.0
"""A limit stays on the page until the server is active this long after it last held."""

Level = Literal["good", "warn", "bad"]


@dataclass(frozen=True)
class Finding:
    title: str
    text: str
    level: Level = "good"
    age: float = 0.0
    """This many seconds have passed since the finding last held."""


async def describe_activity(service: Service) -> Finding:
    """Return what the server is doing now."""
    admission, lifecycle = service.admission, service.lifecycle
    if lifecycle.state == "failed":
        cause = _as_text(str(await service.engine.failed()))
        return Finding("The engine has failed", f"{cause} The server is exiting.", "bad")
    in_flight = f"{_requests(admission.in_flight)} in flight"
    if lifecycle.pause.active:
        text = f"{in_flight}, {lifecycle.pause.held:,} of them held until POST /resume."
        return Finding("Paused by a trainer", text, "warn")
    if (silence := _silence(service)) >= SILENCE_SECONDS:
        text = (
            f"{in_flight}. The engine is in one long pass, is waiting for an adapter or a grammar, "
            f"or has hung. It counts as dead after {service.settings.stall_timeout:g} s without "
            "progress (--stall-timeout)."
        )
        return Finding(f"No pass has finished for {silence:.0f} s", text, "warn")
    if lifecycle.state != "ready":
        new = "still served" if lifecycle.state == "draining" else "refused"
        return Finding("Shutting down", f"{in_flight}. New requests are {new}.", "warn")
    if _has_work(service):
        return Finding("Serving", f"{in_flight}.")
    if lifecycle.open_requests:
        text = (
            f"{_requests(lifecycle.open_requests)} open but not in the engine: being received, "
            "waiting for the disk, or being read by a client."
        )
        return Finding("Serving", text)
    return Finding("Idle", "No request is in flight.")


def find_limits(service: Service, adapters_on_device: int) -> list[Finding]:
    """Return what turned requests away or held them back, in the last minute of activity."""
    now, passes = time.monotonic(), service.metrics.passes
    findings = _refusals(service, now) + _holds(service, adapters_on_device, now)
    ages = [finding.age for finding in findings]
    if passes.last_at is not None:
        ages.append(now - passes.last_at)
    findings = [finding for finding in findings if finding.age <= min(ages) + LIMITS_KEPT_SECONDS]
    if findings or passes.last_at is None:
        return findings
    if service.lifecycle.pause.active or _silence(service) >= SILENCE_SECONDS:
        return []
    if (wait := _longest_wait(service)) >= SILENCE_SECONDS:
        text = (
            f"A request has waited {wait:.0f} s for its first token, but no limit held it out of a "
            "pass. A long prompt or a large schema can take that long."
        )
        return [Finding("Not known", text, "warn")]
    latest = passes.latest()
    if latest.requests > latest.passes:
        text = "Requests joined a forward pass as they arrived."
    else:
        text = (
            "Requests ran one at a time and none was held back, so there was nothing to coalesce."
        )
    return [Finding("Nothing", text, "good", now - passes.last_at)]


def _has_work(service: Service) -> bool:
    """Return whether a request needs the engine. One in flight may only be left to be read."""
    admission, load = service.admission, service.engine.load
    return bool(admission.queued or (admission.in_flight and (load.running or load.waiting)))


def _longest_wait(service: Service) -> float:
    oldest = next(iter(service.admission.queue), None)
    return time.perf_counter() - oldest.admitted if oldest else 0.0


def _silence(service: Service) -> float:
    """Return for how long the engine has had work and reported nothing."""
    if not _has_work(service):
        return 0.0
    admission = service.admission
    spans = [time.perf_counter() - admission.active_at]
    if (last_pass := service.metrics.passes.last_at) is not None:
        spans.append(time.monotonic() - last_pass)
    # The requests that have left the queue may all be done, and only waiting for slow readers.
    if admission.queue and not service.engine.load.running:
        spans.append(_longest_wait(service))
    return min(spans)


def _refusals(service: Service, now: float) -> list[Finding]:
    admission = service.admission
    settings = {
        "max_queue": admission.max_queue,
        "max_queue_per_adapter": admission.max_queue_per_adapter,
    }
    findings = []
    for cause, recent in service.metrics.refusals.items():
        requests, age = _requests(recent.count), now - recent.last_at
        if isinstance(cause, int):
            text = f"{requests} got a {cause} within a minute."
            if recent.message:
                text += f" The last was told: {recent.message}"
            title = "Requests refused" if cause in (429, 503) else "Requests failed"
            findings.append(Finding(title, text, "bad", age))
        else:
            effect = f"{requests} got a 429 within a minute."
            findings.append(_advise(remedy_for(cause, settings), effect, "bad", age))
    return findings


def _holds(service: Service, adapters_on_device: int, now: float) -> list[Finding]:
    info = service.engine.info
    places_full = info.max_loras is not None and adapters_on_device >= info.max_loras
    findings = []
    for reason, hold in service.metrics.passes.holds().items():
        remedy = remedy_for(reason, asdict(info), places_full=places_full)
        effect = f"A request waited in {hold.blocked:,} of {hold.passes:,} passes."
        findings.append(_advise(remedy, effect, "warn", now - hold.at))
    return findings


def _advise(remedy: Remedy, effect: str, level: Level, age: float) -> Finding:
    text = f"{effect} {_capitalized(remedy.action)}."
    return Finding(_capitalized(remedy.title), text, level, age)


def _requests(count: int) -> str:
    return "1 request" if count == 1 else f"{count:,} requests"


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


def _as_text(message: str) -> str:
    """Escape the surrogates that a file's name can bring into a message, since JSON has none."""
    return message.encode(errors="backslashreplace").decode()
