"""This module defines the figures of a workload, as they are written to JSON."""

from dataclasses import dataclass

import numpy as np

from app.cli.bench.workloads import Workload


@dataclass(frozen=True)
class Latency:
    median: float
    p99: float

    @classmethod
    def in_ms(cls, seconds: list[float]) -> "Latency | None":
        if not seconds:
            return None
        median, p99 = np.percentile(seconds, [50, 99])
        return cls(round(1000 * float(median), 2), round(1000 * float(p99), 2))


@dataclass(frozen=True)
class QuietResult:
    """This is how the quiet client fared, either alone or beside the flood."""

    requests: int
    first_token_ms: Latency | None
    longest_first_token_ms: float | None
    between_tokens_ms: Latency | None
    no_first_token: int
    """The client gave up on this many. Their waits count above, which makes those lower bounds."""
    failures: dict[str, int]
    """This counts the other requests that got no whole answer, by status or cause."""


@dataclass(frozen=True)
class FloodPartResult:
    name: str
    answered: int
    output_tokens: int
    slowest_answer_ms: float | None
    failures: dict[str, int]
    """This counts the requests that got no answer, by status or cause."""
    last_failure: str | None


@dataclass(frozen=True)
class NeighbourResult:
    alone: QuietResult
    beside: QuietResult
    flood: list[FloodPartResult]


@dataclass(frozen=True)
class Result:
    """A result summarises one workload. Latencies are taken over the requests of all runs.

    With a flood, the rates are the flood's, and the latencies are the quiet client's beside it.
    """

    workload: Workload
    tokens_per_second: float
    """This counts output tokens, and is the median of `runs`."""
    runs: list[float]
    first_token_ms: Latency | None
    between_tokens_ms: Latency | None
    """This is measured between chunks, so it is per token only if `tokens_per_chunk` is near 1."""
    tokens_per_chunk: float
    cached_tokens: int
    """The server reported that this many prompt tokens came from its prefix cache."""
    client_cpu: float
    """This is the share of one core that the client used."""
    neighbour: NeighbourResult | None = None
