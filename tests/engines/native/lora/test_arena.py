"""Adapters of mixed sizes take turns in a full arena, and keep their contents."""

import random

import pytest
import torch

from adapters.identity import AdapterInfo
from engines.native.lora import arena as arena_module
from engines.native.lora.arena import Arena
from engines.native.lora.packing import PackedAdapter
from engines.native.lora.reading import SizeLimit
from engines.native.lora.store import CudaStore

RANKS = (8, 16, 24, 32, 64)


def random_adapters(values_per_rank):
    sizes = [64 + rank * values_per_rank for rank in RANKS * 4]
    return [PackedAdapter(AdapterInfo("", "", ()), torch.rand(n), {}, 0, False, 0) for n in sizes]


def contents(placed):
    return placed.memory[placed.offset :][: len(placed.packed.data)]


def used(resident):
    return sum(placed.packed.nbytes for placed in resident)


@pytest.mark.parametrize("staging_bytes", [4, 2**12, 2**20])
@torch.inference_mode()
def test_contents_survive_slides_of_any_distance(weights_on, monkeypatch, staging_bytes):
    monkeypatch.setattr(arena_module, "_STAGING_BYTES", staging_bytes)
    rng, adapters, budget = random.Random(0), random_adapters(64), 2**16
    arena, resident, moves = Arena(weights_on("cpu"), budget), [], 0
    for packed in rng.choices(adapters, k=200):
        while used(resident) + packed.nbytes > budget:
            arena.free(resident.pop(rng.randrange(len(resident))))
        before = {placed: placed.offset for placed in resident}
        resident.append(arena.put(packed))
        moves += sum(placed.offset != offset for placed, offset in before.items())
        assert all(torch.equal(contents(placed), placed.packed.data) for placed in resident)
    assert moves > 50
    assert not arena.memory[:64].any()


@pytest.mark.gpu
@torch.inference_mode()
def test_steps_in_flight_read_whole_adapters_while_others_are_uploaded_and_moved(weights_on):
    rng, budget, base = random.Random(0), 2**28, weights_on("cuda")
    adapters = [
        PackedAdapter(one.info, one.data.pin_memory(), {}, 0, False, 0)
        for one in random_adapters(2**18)
    ]
    expected = {packed: packed.data.cuda() for packed in adapters}
    store = CudaStore(base, lambda: None, SizeLimit.of(budget, budget), Arena(base, budget))
    resident, moves, moves_while_uploading = [], 0, 0

    def launch_step():
        """Like a forward pass, it reads its adapters well after the host has gone on."""
        held = [placed for placed in resident if store.is_ready(placed)]
        held = rng.sample(held, min(2, len(held)))
        torch.cuda._sleep(rng.choice([0, 10**7]))
        checks = [(contents(placed) == expected[placed.packed]).all() for placed in held]
        return held, checks, torch.cuda.current_stream().record_event()

    held, checks, done = launch_step()
    verdicts = []
    for _ in range(300):
        for packed in rng.choices(adapters, k=rng.randint(0, 3)):
            # Adapters that are being uploaded are in use too, until there is no other room.
            idle = [placed for placed in resident if placed not in held]
            idle.sort(key=lambda placed: not store.is_ready(placed))
            while used(resident) + packed.nbytes > budget:
                resident.remove(idle[0])
                store.free(idle.pop(0))
            for victim in store.in_the_way(packed, filter(store.is_ready, idle[:2])):
                resident.remove(victim)
                store.free(victim)
            before = {placed: (placed.offset, store.is_ready(placed)) for placed in resident}
            resident.append(store.place(packed))
            moved = [ready for placed, (at, ready) in before.items() if placed.offset != at]
            moves += len(moved)
            moves_while_uploading += moved.count(False)
        following = launch_step()
        done.synchronize()
        verdicts += checks
        held, checks, done = following
    torch.cuda.synchronize()
    assert moves > 20 and moves_while_uploading and len(verdicts) > 100
    assert torch.stack(verdicts + checks).all()
    assert all(torch.equal(contents(placed), expected[placed.packed]) for placed in resident)
