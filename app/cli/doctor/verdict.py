"""This module interprets a probe's figures, and names the flag that would change them."""

from dataclasses import dataclass
from typing import get_args

from app.cli.doctor.probe import Probe
from app.observability.remedies import BINDING, QueueLimit, remedy_for

FULL = 0.75
"""A batch with this share of the clients counts as full, since requests start a little apart."""
SHARING = 1.5
"""A ratio below this means that requests ran one at a time, apart from brief overlaps."""


@dataclass(frozen=True)
class Verdict:
    coalesces: bool
    headline: str
    findings: list[str]


def judge(probe: Probe) -> Verdict:
    clients, ratio = len(probe.models), probe.together.ratio
    shares = probe.together.blocked
    limits = sorted((k for k in shares if shares[k] >= BINDING), key=lambda k: -shares[k])
    findings = [
        f"A request waited in {shares[limit]:.0%} of the passes. {_remedy(limit, probe)}"
        for limit in limits
    ]
    full = ratio >= FULL * clients
    if not full and not findings:
        findings = [_remedy(limit, probe) for limit in _limits_too_small(probe)]
    figure = f"{clients} concurrent requests ran {ratio:.2f} to a forward pass"
    if full or (ratio >= SHARING and not findings):
        verdict = Verdict(True, f"Requests are coalesced: {figure}.", findings)
    elif findings:
        verdict = Verdict(False, f"Batching is held back: {figure}.", findings)
    else:
        upstream = (
            "No limit of the server held them, so they reached it one at a time. Look for a proxy "
            "or a tunnel on the way that allows only one connection."
        )
        verdict = Verdict(False, f"Requests are not coalesced: {figure}.", [upstream])
    for limit in get_args(QueueLimit):
        if count := probe.refused.get(limit):
            refusals = (
                f"Since start-up, the server has answered 429 to {count:,.0f} of its requests."
            )
            verdict.findings.append(f"{refusals} {_remedy(limit, probe)}")
    if probe.alone.ratio > 1.05:
        verdict.findings.append("Other clients were using the server, and are in these figures.")
    return verdict


def _limits_too_small(probe: Probe) -> list[str]:
    """Return the limits that this load exceeds, for an engine that does not report them."""
    clients = len(probe.models)
    needed = {
        "sequences": ("max_num_seqs", clients),
        "tokens": ("max_num_batched_tokens", clients),
        "kv_cache": ("kv_cache_tokens", clients * (probe.prompt_tokens + probe.output_tokens)),
        "adapter_memory": ("max_loras", _adapter_count(probe)),
    }
    return [
        limit
        for limit, (setting, need) in needed.items()
        if probe.engine.get(setting) and int(probe.engine[setting]) < need
    ]


def _remedy(limit: str, probe: Probe) -> str:
    places = probe.engine.get("max_loras")
    places_full = bool(places and int(places) < _adapter_count(probe))
    return str(remedy_for(limit, probe.engine, places_full=places_full))


def _adapter_count(probe: Probe) -> int:
    return len(set(probe.models) - {probe.base})
