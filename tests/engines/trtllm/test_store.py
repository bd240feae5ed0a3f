import asyncio
import random
import shutil
import tempfile
from dataclasses import replace

import pytest
from msgspec import structs

from adapters.errors import AdapterError
from adapters.formats import read_adapter
from adapters.sources.files import ref_of
from engines.protocol import CacheEvent, Load
from engines.trtllm import executor, normalise, places, store, wait_line
from tests.engines.contract.harness import PROMPT, collect, running, until
from tests.support.models import make_adapter
from tests.support.oracle import Oracle

RANK_8 = 8 * 2 * (128 + 96 + 96 + 128 + 3 * 224) * 2
"""The bytes of a normalised copy of red or green."""
PADDED_RANK_8 = 8 * 2 * 7 * 224 * 2
"""Upstream pads each module of its own copy to the widest."""
SLOT = 24 * 2 * 7 * 288 * 2
ONE_SLOT = {"adapter_memory": SLOT, "adapter_host_memory": SLOT}
RANK_24 = {"lora_config.max_lora_rank": 24}


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Lists the normalised copies on disk."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folders = lambda: tmp_path.glob("loraplex-adapters-*/*")  # noqa: E731
    return lambda: {path.name for path in folders() if not path.name.startswith(("probe", "model"))}


def content_hash(engine, ref):
    return engine.engine.residents[ref.version].info.content_hash


async def test_weights_whose_short_digests_collide_are_kept_apart(tiny_model, colours, monkeypatch):
    def colliding(*arguments):
        adapter = read_adapter(*arguments)
        return replace(adapter, info=structs.replace(adapter.info, digest="0" * 16))

    monkeypatch.setattr(normalise, "read_adapter", colliding)
    async with running("1.3.0", tiny_model) as engine:
        for ref in (colours["red"], colours["green"]):
            answer = await engine.ask(adapter=ref)
            assert answer.tokens == Oracle(tiny_model, ref.path).greedy(PROMPT, 8)
            assert answer.summary.adapter_digest == "0" * 16


async def test_equal_weights_share_one_id_and_one_copy(tiny_model, colours, tmp_path, copies):
    twin = ref_of("twin", shutil.copytree(colours["red"].path, tmp_path / "twin"))
    async with running("1.2.1", tiny_model) as engine:
        before = len(engine.llm.worker.loras)
        await asyncio.gather(engine.ask(adapter=colours["red"]), engine.ask(adapter=twin))
        assert len(engine.llm.worker.loras) == before + 1
        engine.engine.unload_adapter(twin)
        await until(lambda: copies() == {content_hash(engine, colours["red"])})
        assert list(engine.engine.residents) == [colours["red"].version]
    assert not list(tmp_path.glob("loraplex-adapters-*"))


async def test_the_folder_is_bounded_and_an_evicted_adapter_keeps_its_id(
    tiny_model, colours, copies, version
):
    options = {"loraplex.adapter_folder_bytes": RANK_8}
    async with running(version, tiny_model, options=options) as engine:
        before = len(engine.llm.worker.loras)
        names = ("red", "green", "red")
        red, green, again = await asyncio.gather(*(engine.ask(adapter=colours[n]) for n in names))
        later = [await engine.ask(adapter=colours[name]) for name in ("green", "red")]
        assert red.tokens == again.tokens == later[1].tokens != green.tokens
        assert later[1].summary.adapter_source == "disk"
        assert len(engine.llm.worker.loras) == before + 2
        await until(lambda: copies() == {content_hash(engine, colours["red"])})
        with pytest.raises(AdapterError, match="adapter_folder_bytes"):
            await engine.ask(adapter=colours["blue"])


async def test_a_stream_keeps_its_copy_when_the_folder_needs_the_room(
    tiny_model, colours, tmp_path, copies, monkeypatch
):
    monkeypatch.setattr(wait_line, "PATIENCE", 0.05)
    monkeypatch.setattr(store, "GRACE", 0)
    leaving = ref_of("leaving", shutil.copytree(colours["red"].path, tmp_path / "leaving"))
    options = {"loraplex.adapter_folder_bytes": RANK_8}
    async with running("1.2.1", tiny_model, options=options, max_loras=1) as engine:
        long = engine.submit(adapter=leaving, max_tokens=1000)
        await until(lambda: engine.engine.load.running)
        shutil.rmtree(leaving.path)
        engine.engine.unload_adapter(leaving)
        await engine.ask(adapter=colours["green"])
        await until(lambda: engine.engine.load.running)
        long.stop(0)
        [choice] = (await collect(long)).choices
        assert choice.finish_reason == "stop"
        engine.check_greedy(Oracle(tiny_model, colours["red"].path), PROMPT, choice)
        await until(lambda: copies() == {content_hash(engine, colours["green"])})


async def test_new_adapters_are_refused_before_the_leak_fills_memory(tiny_model, colours):
    options = {"loraplex.adapter_leak_bytes": PADDED_RANK_8}
    async with running("1.2.1", tiny_model, options=options) as engine:
        first = await engine.ask(adapter=colours["red"])
        with pytest.raises(AdapterError, match=r"never frees.*Restart the server"):
            await engine.ask(adapter=colours["green"])
        engine.engine.unload_adapter(colours["red"])
        assert (await engine.ask(adapter=colours["red"])).tokens == first.tokens


async def test_a_rank_beyond_the_limit_names_the_option(tiny_model, tmp_path):
    ref = ref_of("wide", make_adapter(tiny_model, tmp_path, r=100))
    async with running("1.2.1", tiny_model) as engine:
        with pytest.raises(AdapterError, match=r"lora_config\.max_lora_rank=100"):
            await engine.ask(adapter=ref)
    async with running("1.2.1", tiny_model, options={"lora_config.max_lora_rank": 100}) as engine:
        answer = await engine.ask(adapter=ref, logprobs=0)
        engine.check_greedy(Oracle(tiny_model, tmp_path), PROMPT, answer.choices[0])


async def test_weights_that_overflow_once_scaled_are_refused(tiny_model, tmp_path):
    ref = ref_of("loud", make_adapter(tiny_model, tmp_path, lora_alpha=10**8))
    async with running("1.3.0", tiny_model, dtype="float16") as engine:
        with pytest.raises(AdapterError, match="overflow float16"):
            await engine.ask(adapter=ref)


async def test_adapters_in_use_never_overfill_the_executors_cache(tiny_model, colours):
    async with running("1.2.1", tiny_model, options=RANK_24, **ONE_SLOT) as engine:
        await engine.idle()
        asked = (engine.ask(adapter=ref, max_tokens=30) for ref in colours.values())
        assert [len(answer.tokens) for answer in await asyncio.gather(*asked)] == [30] * 3
        assert CacheEvent("eviction", "device") in await engine.events(CacheEvent)


@pytest.mark.parametrize(
    ("limit", "flag"), [(ONE_SLOT, "--adapter-memory"), ({"max_loras": 1}, "--max-loras")]
)
async def test_what_pins_leave_no_room_for_is_refused(tiny_model, colours, limit, flag):
    async with running("1.3.0", tiny_model, options=RANK_24, **limit) as engine:
        await engine.engine.load_adapter(colours["red"], pinned=True)
        with pytest.raises(AdapterError, match=flag):
            await engine.ask(adapter=colours["blue"])
        engine.engine.unload_adapter(colours["red"])
        assert len((await engine.ask(adapter=colours["blue"])).tokens) == 8


async def test_a_storm_of_cancels_and_unloads_leaves_nothing_behind(
    tiny_model, colours, copies, monkeypatch
):
    monkeypatch.setattr(executor, "ABORT_SECONDS", 0.2)
    # Without patience, the storm is one of pauses too.
    for module in (places, wait_line):
        monkeypatch.setattr(module, "PATIENCE", 0)
        monkeypatch.setattr(module, "REVIEW_SECONDS", 0.005)
    monkeypatch.setattr(places, "TURN", 0)
    monkeypatch.setattr(store, "GRACE", 0.05)
    refs, rng = [colours[name] for name in sorted(colours)], random.Random(0)
    options = RANK_24 | {"loraplex.adapter_folder_bytes": 4 * RANK_8}

    async def client():
        for _ in range(15):
            ref, action = rng.choice(refs), rng.choice(["read", "stop", "close", "unload"])
            generation = engine.submit(adapter=ref, seeds=(1, 2), max_tokens=4)
            await asyncio.sleep(rng.choice([0, 0.002, 0.02]))
            if action == "close":
                generation.close()
                continue
            if action == "stop":
                generation.stop(0)
            if action == "unload":
                engine.engine.unload_adapter(ref)
            assert (await collect(generation)).choices[1].tokens == expected[ref]

    async with running("1.2.1", tiny_model, options=options, max_num_seqs=3, **ONE_SLOT) as engine:
        expected = {ref: Oracle(tiny_model, ref.path).greedy(PROMPT, 4) for ref in refs}
        await asyncio.gather(*(client() for _ in range(6)))
        for ref in refs:
            engine.engine.unload_adapter(ref)
        await until(lambda: engine.engine.load == Load() and not copies())
