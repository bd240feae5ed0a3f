"""Adapters fit the slots and the memory that upstream really gives them."""

import asyncio
from types import SimpleNamespace

import psutil
import pytest

from adapters.errors import AdapterError
from engines.protocol import StepStats
from engines.trtllm import arguments
from tests.engines.contract.harness import running
from tests.engines.trtllm import standin
from tests.engines.trtllm.test_store import ONE_SLOT, PADDED_RANK_8, RANK_8, RANK_24


@pytest.mark.parametrize(("graphs", "together"), [({}, 1), (None, 2)], ids=["graphs", "no graphs"])
async def test_a_cuda_graph_gets_no_more_adapters_than_it_has_slots(
    tiny_model, colours, graphs, together
):
    options = RANK_24 | {"cuda_graph_config": graphs}
    refs = [colours["red"], colours["green"]]
    async with running("1.3.0", tiny_model, options=options, **ONE_SLOT) as engine:
        for ref in refs:
            await engine.engine.load_adapter(ref)
        answers = await asyncio.gather(*(engine.ask(adapter=ref, max_tokens=20) for ref in refs))
        assert [len(answer.tokens) for answer in answers] == [20, 20]
        assert max(step.sequences for step in await engine.events(StepStats)) == together


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 1), (2, 1), (1, 2)])
async def test_the_caches_stay_within_their_flags(tiny_model, tensor, pipeline):
    flags = {"adapter_memory": 4 << 20, "adapter_host_memory": 9 << 20}
    flags |= {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    async with running("1.3.0", tiny_model, **flags) as engine:
        llm, info = engine.llm, engine.engine.info
    with standin.installed("1.3.0") as package:
        slot = package.lora.cache_bytes(llm.args, llm.worker.base.config, adapters=1)
    device, host = llm.args.lora_config.max_loras * slot, llm.args.lora_config.max_cpu_loras * slot
    assert (info.adapter_bytes, info.adapter_host_bytes) == (device, host)
    assert device <= 4 << 20 < device + slot and host <= 9 << 20 < host + slot


async def test_leaked_copies_take_half_of_the_memory_that_the_executor_leaves(
    tiny_model, colours, monkeypatch
):
    allowed = 2 * RANK_8  # This would hold two copies, if upstream did not pad them.

    def memory():
        started = any(child.name() == "sh" for child in set(psutil.Process().children()) - before)
        return SimpleNamespace(available=2 * allowed if started else 1 << 40)

    before = set(psutil.Process().children())
    monkeypatch.setattr(psutil, "virtual_memory", memory)
    async with running("1.3.0", tiny_model) as engine:
        await engine.ask(adapter=colours["red"])
        assert list(engine.llm.worker.loras.values())[-1].leaked_bytes == PADDED_RANK_8
        with pytest.raises(AdapterError, match=f"{allowed:,} bytes of host memory"):
            await engine.ask(adapter=colours["green"])


async def test_the_gpu_copies_of_release_1_2_are_counted_without_padding(
    tiny_model, colours, monkeypatch
):
    weights = (tiny_model / "model.safetensors").stat().st_size
    monkeypatch.setattr(arguments, "_gpu", lambda: ("card", weights + 8 * RANK_8))
    async with running("1.2.1", tiny_model, gpu_memory_utilization=0.5) as engine:
        await asyncio.gather(
            engine.ask(adapter=colours["red"]), engine.ask(adapter=colours["green"])
        )
        with pytest.raises(AdapterError, match=r"After 2 named adapters.* bytes of GPU memory"):
            await engine.ask(adapter=colours["blue"])
