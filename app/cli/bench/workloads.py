"""This module defines the workloads. It is cheap to import, so the command's help lists them."""

import random
from dataclasses import dataclass
from itertools import cycle, islice

from adapters.errors import LoraplexError

FIRST_TOKEN = 100
"""Prompts avoid the lowest ids, where many tokenizers keep their special tokens."""


class BenchError(LoraplexError):
    """The server failed or cut a request short, so no figure is given."""


@dataclass(frozen=True)
class FloodPart:
    """A part of a flood is a group of clients that all send one kind of request."""

    name: str
    clients: int
    input_tokens: int
    output_tokens: int
    n: int = 1
    schema_objects: int = 0
    """Each request has a new schema of this many objects, each with 400 optional properties."""
    rotates: bool = False
    """If this is true, each request takes the next adapter. Otherwise a client keeps to one."""


@dataclass(frozen=True)
class Flood:
    parts: tuple[FloodPart, ...]
    alone_seconds: float = 10
    """The quiet client is first measured alone for this long, or until it has sent its requests."""
    head_start_seconds: float = 2
    """The flood then has this long to fill the server."""
    beside_seconds: float = 25
    patience_seconds: float = 20
    """The quiet client gives up on a request after this long."""


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: int
    input_tokens: int
    output_tokens: int
    adapters: int = 0
    """This many of the server's adapters share the requests. With 0, the base model gets them."""
    pattern: str = "r16-*"
    """This glob selects adapters by name. benchmarks/make_model.py writes `r16-*` and `mix-*`."""
    zipf: float = 0.0
    """The k-th adapter gets traffic in proportion to 1 / k^zipf."""
    n: int = 1
    vocab_size: int = 32_000
    """Prompts use token ids below this."""
    flood: Flood | None = None
    """With a flood, the sizes above are the quiet client's, which has the first adapter."""

    def schedule(self, adapters: list[str], run: int) -> list[str | None]:
        """Return each request's adapter. The order is seeded, so all servers get the same one."""
        rng = random.Random(f"{self.name}-{run}")
        if not adapters:
            return [None] * self.requests
        if self.zipf:
            weights = [rank**-self.zipf for rank in range(1, len(adapters) + 1)]
            return list(rng.choices(adapters, weights, k=self.requests))
        return list(rng.sample(list(islice(cycle(adapters), self.requests)), self.requests))

    def prompt(self) -> list[int]:
        """Return a random prompt. It is unseeded, so a repeated run misses the prefix cache."""
        return random.Random().choices(range(FIRST_TOKEN, self.vocab_size), k=self.input_tokens)


# The 384 choices are more than the 256 sequences that loraplex runs at once on a GPU. The flood
# uses up to 28 adapters at a time, so a device with 32 places has room for the quiet client's.
GPU_FLOOD = Flood(
    (
        FloodPart("many choices", 3, 64, 512, n=128),
        FloodPart("long prompts", 2, 3968, 64),
        FloodPart("cold adapters", 21, 128, 64, rotates=True),
        FloodPart("slow schemas", 2, 32, 8, schema_objects=12),
    )
)
# The 72 choices are more than the 64 sequences that loraplex runs at once on a CPU.
CPU_FLOOD = Flood(
    (
        FloodPart("many choices", 2, 16, 32, n=36),
        FloodPart("long prompts", 1, 768, 8),
        FloodPart("cold adapters", 2, 32, 8, rotates=True),
        FloodPart("slow schemas", 1, 16, 4, schema_objects=4),
    )
)

GPU = (
    Workload("base", 64, 256, 512, 128),
    Workload("single-base", 1, 6, 512, 128),
    Workload("single", 1, 6, 512, 128, adapters=1),
    Workload("mixed", 64, 256, 512, 128, adapters=32),
    Workload("ranks", 64, 256, 512, 128, adapters=32, pattern="mix-*"),
    Workload("churn", 64, 256, 512, 128, adapters=128, zipf=1.0),
    Workload("churn-ranks", 64, 256, 512, 128, adapters=128, pattern="mix-*", zipf=1.0),
    Workload("fanout", 8, 32, 2048, 64, adapters=1, n=8),
    Workload("long", 8, 16, 16_000, 128, adapters=8),
    Workload("neighbour", 1, 1000, 32, 4, adapters=128, flood=GPU_FLOOD),
)
CPU = (
    Workload("cpu-single", 1, 6, 128, 32, adapters=1),
    Workload("cpu-base", 8, 32, 128, 32),
    Workload("cpu-mixed", 8, 32, 128, 32, adapters=8),
)
CPU_NEIGHBOUR = Workload("cpu-neighbour", 1, 1000, 16, 4, adapters=8, flood=CPU_FLOOD)
CUSTOM = Workload("custom", 8, 16, 128, 32, pattern="*")
WORKLOADS = {workload.name: workload for workload in (CUSTOM, *GPU, *CPU, CPU_NEIGHBOUR)}
