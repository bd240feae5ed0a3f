"""Adapters wait for room, take turns and fail alone. The clock is the test's own."""

import pytest

from adapters.errors import AdapterUnavailableError
from engines.native.process.messages import Cancel, LoadAdapter, UnloadAdapter
from engines.native.scheduling.adapter_reads import MAX_HUNG_READS, MAX_READS
from engines.protocol import AdapterRead, CacheEvent
from tests.engines.native.scheduling.bare import Bare, CountingRunner, ref

ROOMY = {"pages": 4096, "sequences": 64, "tokens": 256}


def test_fifty_requests_for_a_cold_adapter_read_it_once_while_a_stream_flows():
    engine = Bare()
    engine.disk.slow = True
    stream = engine.submit(max_tokens=30)
    keys = [engine.submit(adapter=ref("cold")) for _ in range(50)]
    for _ in range(21):
        engine.step()
    assert len(engine.replies[stream].tokens[0]) == 20
    assert engine.steps[-1].blocked == ("adapter_loading",)
    engine.drain()
    assert engine.disk.reads == ["cold"]
    assert {engine.replies[key].summary.adapter_source for key in keys} == {"disk"}


def test_a_cold_adapter_is_next_in_line_after_two_seconds():
    for full_tier in ({"loras": 1}, {"device": 1}, {"host": 1}):
        engine = Bare(**full_tier)
        engine.submit(adapter=ref("hot"), max_tokens=8)
        engine.step()
        cold, overtakers = engine.submit(adapter=ref("cold")), []
        while not engine.replies[cold].summary:
            overtakers.append(engine.submit(adapter=ref("hot"), max_tokens=8))
            engine.step(0.1)
            engine.step(0.1)
            assert engine.now < 10
        assert 2000 <= engine.replies[cold].summary.queue_ms < 3500
        assert engine.replies[overtakers[5]].summary
        engine.drain()
        assert all(reply.summary for reply in engine.replies.values())


def test_the_least_recently_used_adapter_leaves_first():
    engine = Bare(device=2, host=3)
    sources = []
    for name in "abacbdca":
        key = engine.submit(adapter=ref(name))
        engine.drain()
        sources.append(engine.replies[key].summary.adapter_source)
    assert sources == ["disk", "disk", "device", "disk", "host", "disk", "host", "disk"]
    assert engine.events.count(CacheEvent("eviction", "host")) == 2


def test_a_pinned_adapter_stays_and_one_that_can_never_fit_names_the_flag():
    engine = Bare(device=5)
    engine.core.handle(LoadAdapter(next(engine.ids), ref("pinned", 3), pinned=True))
    engine.drain()
    keys = [engine.submit(adapter=ref(name, size)) for name, size in [("a", 2), ("b", 2), ("c", 3)]]
    engine.drain()
    assert [bool(engine.replies[key].summary) for key in keys] == [True, True, False]
    assert "--adapter-memory" in str(engine.replies[keys[2]].error)
    assert engine.residents["pinned@0"].tier == "device"


@pytest.mark.parametrize("full_tier", [{"loras": 8}, {"device": 8}, {"host": 8}])
def test_a_cold_adapter_pauses_one_other_and_the_rest_never_notice(full_tier):
    engine = Bare(**ROOMY, **full_tier, runner=CountingRunner)
    names = [f"resident-{index}" for index in range(8)]
    streams = {name: engine.submit(adapter=ref(name), max_tokens=2000) for name in names}
    engine.run(200)
    cold, short = engine.submit(adapter=ref("cold"), max_tokens=20), []
    engine.runner.served.clear()
    for _ in range(40):
        short += [engine.submit(adapter=ref(name), max_tokens=1) for name in names]
        engine.run(10)
    assert 2000 <= engine.replies[cold].summary.queue_ms < 2100
    passes = engine.runner.served
    paused = {name for name, key in streams.items() if not all(key in one for one in passes)}
    assert len(paused) == 1
    slow = [engine.replies[key] for key in short if engine.replies[key].summary.queue_ms > 20]
    assert {reply.request.adapter.name for reply in slow} == paused
    assert set(streams.values()) <= set(passes[-1])


def test_a_large_adapter_pauses_only_as_many_as_it_needs():
    engine = Bare(**ROOMY, device=10, runner=CountingRunner)
    sizes = {"a": 1, "b": 1, "c": 4, "d": 4}
    streams = {engine.submit(adapter=ref(n, size), max_tokens=999): n for n, size in sizes.items()}
    engine.run(20)
    engine.steps_to_first_token(engine.submit(adapter=ref("cold", 5), max_tokens=50))
    running = [name for key, name in streams.items() if key in engine.runner.served[-1]]
    assert sorted(sizes[name] for name in running) == [1, 4]


@pytest.mark.parametrize("full_tier", [{"loras": 1}, {"host": 1}])
def test_paused_requests_resume_with_the_same_tokens_though_their_folders_are_gone(full_tier):
    engine = Bare(**ROOMY, **full_tier)
    keys = [engine.submit(adapter=ref(name), n=2, max_tokens=80) for name in "abc"]
    for key in keys:
        engine.steps_to_first_token(key, seconds=0.1)
    assert engine.now < 5
    assert not any(engine.replies[key].summary for key in keys)
    engine.disk.gone = set("abc")
    engine.drain()
    assert all(map(engine.gave_its_own_tokens, keys))


def test_adapters_that_take_turns_finish_prompts_that_outlast_a_turn():
    engine = Bare(pages=30, tokens=1, loras=1)
    keys = [engine.submit([token] * 100, adapter=ref(f"a{token}")) for token in (1, 2)]
    engine.drain()
    assert all(map(engine.gave_its_own_tokens, keys))


def test_a_pin_that_takes_the_last_place_lets_running_requests_finish():
    engine = Bare(**ROOMY, loras=1)
    running = engine.submit(adapter=ref("a"), max_tokens=100)
    engine.step()
    engine.core.handle(LoadAdapter(pin := next(engine.ids), ref("pinned"), pinned=True))
    engine.run(5)
    late = engine.submit(adapter=ref("a"))
    engine.drain()
    assert engine.gave_its_own_tokens(running)
    assert "--max-loras" in str(engine.replies[late].error)
    assert engine.loads[pin].digest == "pinned@0" and engine.residents["pinned@0"].pinned


def test_an_adapter_that_is_too_large_is_read_once_for_each_version():
    engine = Bare(device=64)
    for version in (0, 1):
        for _ in range(14):
            key = engine.submit(adapter=ref("large", 98, version))
            engine.drain()
            assert "--adapter-memory" in str(engine.replies[key].error)
    assert engine.disk.reads == ["large", "large"]


def test_hung_reads_fail_at_the_deadline_and_hold_nobody_else():
    engine = Bare(read_timeout=60)
    hung = [engine.submit(adapter=ref(name)) for name in ("hung-1", "hung-2")]
    cold = engine.submit(adapter=ref("cold"))
    engine.run(30, seconds=0.1)
    assert engine.gave_its_own_tokens(cold)
    engine.run(56, seconds=1)
    assert not any(engine.replies[key].error for key in hung)
    engine.run(2, seconds=1)
    hung.append(engine.submit(adapter=ref("hung-1")))
    engine.step()
    assert all(isinstance(engine.replies[key].error, AdapterUnavailableError) for key in hung)
    assert len(engine.disk.hung) == 2
    assert not any(event.error for event in engine.events if isinstance(event, AdapterRead))

    # The storage comes back.
    engine.disk.pending, engine.disk.hung = engine.disk.hung, []
    engine.disk.finish()
    engine.submit(adapter=ref("hung-1"))
    engine.step()
    assert len(engine.disk.hung) == 1


def test_dead_storage_takes_a_bounded_number_of_threads():
    engine = Bare(read_timeout=10)
    keys = [engine.submit(adapter=ref(f"hung-{index}")) for index in range(200)]
    engine.run(400, seconds=1)
    assert all(isinstance(engine.replies[key].error, AdapterUnavailableError) for key in keys)
    assert len(engine.disk.hung) <= MAX_HUNG_READS + MAX_READS


def test_an_adapter_whose_requests_have_left_is_not_read_or_waited_for():
    engine = Bare(loras=1)
    engine.disk.slow = True
    keys = [engine.submit(adapter=ref(name)) for name in "abcd"]
    engine.step()
    for key in keys:
        engine.core.handle(Cancel(key))
    engine.core.handle(UnloadAdapter("a@0"))
    engine.drain()
    assert engine.disk.reads == ["a", "b"]
    assert (engine.residents, engine.adapters.blocked) == ({}, set())
