"""Random churn on the arena's bookkeeping, with a list standing for the memory."""

import random

import pytest

from benchmarks.placement import simulate
from engines.native.lora.allocator import MOVE_LIMIT, Allocator

START = 3


def cheapest_slide(memory, size, evictable=()):
    """By brute force: the fewest cells in use in any range that has `size` others."""
    free = [
        at for at in range(START, len(memory)) if memory[at] is None or memory[at][0] in evictable
    ]
    return min(last - first + 1 - size for first, last in zip(free, free[size - 1 :], strict=False))


@pytest.mark.parametrize("seed", range(40))
def test_whatever_fits_the_budget_is_placed_intact_and_cheaply(seed):
    rng = random.Random(seed)
    budget, share_idle = rng.choice([70, 200, 900]), rng.choice([0, 0.2, 0.6, 1])
    allocator, memory, sizes = Allocator(START, START + budget), [None] * (START + budget), {}

    def cells(key):
        return [(key, index) for index in range(sizes[key])]

    def evict(key):
        start, end = allocator.extents[key]
        memory[start:end] = [None] * sizes.pop(key)
        allocator.free(key)

    for key in range(150):
        size = rng.choice([8, 16, 32, 64, rng.randint(1, 70)])
        while sum(sizes.values()) + size > budget:
            evict(rng.choice(list(sizes)))
        idle = [other for other in sizes if rng.random() < share_idle]
        unaided, at_best = cheapest_slide(memory, size), cheapest_slide(memory, size, set(idle))

        victims = allocator.in_the_way(size, idle)
        assert set(victims) <= set(idle)
        assert unaided > MOVE_LIMIT * size or not victims
        # Only the two adapters at the ends of the window can reach beyond what is needed.
        assert sum(sorted(sizes[victim] for victim in victims)[:-2]) < size
        for victim in victims:
            evict(victim)
        moves = allocator.allocate(key, size)
        assert sum(move.size for move in moves) <= max(MOVE_LIMIT * size, at_best)

        for _, source, target, length in moves:
            contents, memory[source : source + length] = memory[source:][:length], [None] * length
            memory[target : target + length] = contents
        start, end = allocator.extents[key]
        assert start >= START and memory[start:end] == [None] * size
        sizes[key] = size
        memory[start:end] = cells(key)
        assert allocator.extents.keys() == sizes.keys()
        for other, (start, end) in allocator.extents.items():
            assert memory[start:end] == cells(other)


def test_the_smallest_gap_that_fits_is_taken_and_no_idle_adapter_is_looked_at():
    allocator = Allocator(0, 100)
    for key, size in enumerate([30, 5, 10, 5]):
        allocator.allocate(key, size)
    allocator.free(0)
    allocator.free(2)
    idle = iter([1, 3])
    assert allocator.in_the_way(10, idle) == [] and list(idle) == [1, 3]
    assert allocator.allocate("new", 10) == [] and allocator.extents["new"] == (35, 45)


def test_a_promotion_into_a_large_busy_arena_moves_at_most_its_own_size():
    moved = simulate(15 * 10**9, in_use=0.7, requests=3000).moved
    assert len(moved) > 1000 and max(moved) <= 1
