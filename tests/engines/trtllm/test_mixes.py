"""However many mixes clients invent, named adapters keep what they need, and nothing piles up."""

import asyncio
import shutil
from pathlib import Path

import pytest

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.identity import MixPart, mix_of
from adapters.sources.files import SAFETENSORS, ref_of
from engines.trtllm import copies, normalise, reads
from tests.adapters.hung import hanging
from tests.engines.contract.harness import collect, running, until
from tests.engines.trtllm.test_store import PADDED_RANK_8, RANK_8


def scaled(ref, scale):
    return mix_of([MixPart(ref, scale)])


async def test_mixes_use_up_only_their_own_allowance(tiny_model, colours):
    red, green = colours["red"], colours["green"]
    options = {"loraplex.adapter_leak_bytes": 4 * PADDED_RANK_8}
    options |= {"loraplex.adapter_folder_bytes": 2 * RANK_8}
    async with running("1.3.0", tiny_model, options=options) as engine:
        await engine.ask(adapter=green)
        first = await engine.ask(adapter=scaled(red, 0.5))
        for scale in (0.6, 0.7, 0.8):
            with pytest.raises(AdapterError, match=r"After 1 mixes.*loraplex\.mix_leak_bytes"):
                await engine.ask(adapter=scaled(red, scale))
        assert (await engine.ask(adapter=green)).summary.adapter_source == "device"
        folder = Path(engine.llm.args.model).parent
        await until(lambda: not list(folder.glob("scratch-*")))
        await engine.ask(adapter=red)
        assert (await engine.ask(adapter=scaled(red, 0.5))).tokens == first.tokens


async def test_endless_mixes_of_equal_weights_are_not_all_remembered(
    tiny_model, colours, monkeypatch
):
    monkeypatch.setattr(copies, "MAX_MIXES", 3)
    mixes = [scaled(colours["red"], 0.5 + n * 1e-13) for n in range(8)]
    async with running("1.3.0", tiny_model) as engine:
        before = len(engine.llm.worker.loras)
        for mix in mixes:
            await engine.ask(adapter=mix, max_tokens=1)
        await until(lambda: set(engine.engine.residents) == {mix.version for mix in mixes[-3:]})
        await engine.ask(adapter=mixes[0], max_tokens=1)
        assert len(engine.llm.worker.loras) == before + 1


async def test_ranks_that_add_up_to_too_much_are_refused_from_the_headers(
    tiny_model, colours, monkeypatch
):
    monkeypatch.delattr(normalise, "read_adapter")
    mix = mix_of([MixPart(colours["blue"], 1.0), MixPart(colours["green"], 1.0)])
    async with running("1.3.0", tiny_model, options={"lora_config.max_lora_rank": 24}) as engine:
        with pytest.raises(AdapterError, match=r"add up to rank 28.*max_lora_rank=28"):
            await engine.ask(adapter=mix)
        assert not engine.engine._store.copies._refusals


async def test_a_crowd_of_mixes_leaves_half_of_the_device_to_named_adapters(tiny_model, colours):
    async with running("1.3.0", tiny_model, max_loras=2) as engine:
        mixes = [scaled(colours["red"], n / 10) for n in range(1, 5)]
        for mix in mixes:
            await engine.engine.load_adapter(mix)
        crowd = [engine.submit(adapter=mix, max_tokens=1000) for mix in mixes]
        await until(lambda: engine.engine.load.running)
        await engine.ask(adapter=colours["green"])
        assert engine.engine.load.running <= 1
        for generation in crowd:
            generation.stop(0)
            await collect(generation)


async def test_mixes_of_a_hung_folder_leave_threads_to_named_adapters(
    tiny_model, colours, tmp_path, monkeypatch
):
    monkeypatch.setattr(reads, "MAX_THREADS", 3)
    monkeypatch.setattr(reads, "MIX_THREADS", 2)
    hung = ref_of("hung", shutil.copytree(colours["red"].path, tmp_path / "hung"))
    async with running("1.3.0", tiny_model, adapter_read_timeout=1) as engine:
        with hanging(tmp_path / "hung" / SAFETENSORS):
            asked = (engine.ask(adapter=scaled(hung, n / 10)) for n in range(5))
            errors = await asyncio.gather(*asked, return_exceptions=True)
            assert {type(error) for error in errors} == {AdapterUnavailableError}
            assert len((await engine.ask(adapter=colours["green"])).tokens) == 8
