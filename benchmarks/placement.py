"""This script counts the bytes that promotions move inside a full arena. It needs no GPU.

python -m benchmarks.placement
"""

import random
import statistics
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

from adapters.lru import Lru
from engines.native.lora.allocator import Allocator

ADAPTERS = 1000
RANKS = (8, 16, 32, 64)
# These are the sizes for all the projections of Qwen2.5-7B in bfloat16.
BYTES_PER_RANK, TABLE_BYTES = 5_046_272, 5_120


@dataclass
class Outcome:
    hits: int = 0
    moved: list[float] = field(default_factory=list)
    """For each promotion, this is the bytes moved as a multiple of the adapter's size."""


def simulate(budget: int, in_use: float, requests: int) -> Outcome:
    """Ask for adapters by Zipf's law. The latest stay in use, up to this share of the budget."""
    rng, outcome = random.Random(0), Outcome()
    sizes = {str(i): TABLE_BYTES + rng.choice(RANKS) * BYTES_PER_RANK for i in range(ADAPTERS)}
    popularity = list(accumulate(1 / place for place in range(1, ADAPTERS + 1)))
    allocator = Allocator[str](0, budget)
    device = Lru[None](budget, lambda name, _: allocator.free(name))
    running = deque[str]()
    for name in rng.choices(list(sizes), cum_weights=popularity, k=requests):
        while sum(sizes[held] for held in set(running)) > in_use * budget:
            device.release(running.popleft())
        if name in device:
            outcome.hits += 1
        else:
            size = sizes[name]
            while not device.make_room(size):
                device.release(running.popleft())
            idle = (other for other in device if not device.holds(other))
            for victim in allocator.in_the_way(size, idle):
                device.remove(victim)
                allocator.free(victim)
            outcome.moved.append(sum(move.size for move in allocator.allocate(name, size)) / size)
            device.add(name, None, size)
        device.hold(name)
        running.append(name)
    return outcome


def main() -> None:
    requests = 20_000
    print("| Arena | In use | Hit rate | Moved: mean | p99 | max |\n|---|---|---|---|---|---|")
    for gigabytes in (1, 4, 15):
        for in_use in (0.3, 0.7, 0.9, 1.0):
            outcome = simulate(gigabytes * 10**9, in_use, requests)
            moved = outcome.moved
            p99 = statistics.quantiles(moved, n=100)[-1]
            print(
                f"| {gigabytes} GB | {in_use:.0%} | {outcome.hits / requests:.1%} "
                f"| {statistics.mean(moved):.2f} | {p99:.1f} | {max(moved):.1f} |"
            )


if __name__ == "__main__":
    main()
