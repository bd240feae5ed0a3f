import asyncio
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from engines.protocol import EngineError, InvalidRequestError, StartupError
from engines.trtllm import executor
from tests.adapters.hung import no_descriptors
from tests.engines.contract.harness import collect, running, until

FAULTS = {
    "lost a worker process": lambda worker: worker.process.kill(),
    "made no progress": lambda worker: worker.process.suspend(),
    "illegal memory access": lambda worker: setattr(worker, "break_next_step", True),
}


@pytest.mark.parametrize("words", FAULTS)
async def test_a_dead_executor_fails_every_request(tiny_model, colours, words, monkeypatch):
    monkeypatch.setattr(executor, "SHUTDOWN_SECONDS", 0.5)
    monkeypatch.setattr(executor, "ANSWER_SECONDS", 0.5)
    async with running("1.2.1", tiny_model, stall_timeout=3, max_loras=1) as engine:
        worker = engine.llm.worker
        generation = engine.submit(adapter=colours["red"], max_tokens=1000)
        await until(lambda: engine.engine.load.running)
        queued = engine.submit(adapter=colours["green"])
        loading = asyncio.create_task(engine.engine.load_adapter(colours["blue"]))
        FAULTS[words](worker)
        assert words in str(await engine.engine.failed())
        for work in (collect(generation), collect(queued), loading, engine.ask()):
            with pytest.raises(EngineError, match=words):
                await work
    await until(lambda: worker.process.poll() is not None)


@pytest.mark.parametrize("send", ["submit", "abort"])
async def test_a_send_to_a_dead_worker_does_not_hold_up_the_loop(tiny_model, send, monkeypatch):
    async with running("1.2.1", tiny_model) as engine:
        first, bystander = engine.submit(max_tokens=1000), engine.submit(max_tokens=1000)
        await until(lambda: engine.engine.load.running == 2)
        with monkeypatch.context() as patch:
            # The send comes before the watchdog has seen the death.
            patch.setattr(executor, "_is_alive", lambda _: True)
            engine.llm.worker.process.kill()
            await until(lambda: engine.llm.worker.process.poll() is not None)
            if send == "submit":
                engine.submit()
            else:
                first.close()
            await until(lambda: engine.llm.send_is_blocked)
        with pytest.raises(EngineError, match="lost a worker process"):
            await collect(bystander)


async def test_a_shutdown_that_upstream_begins_does_not_hold_up_the_loop(tiny_model, monkeypatch):
    monkeypatch.setattr(executor, "SHUTDOWN_SECONDS", 0.1)
    async with running("1.2.1", tiny_model, stall_timeout=1) as engine:
        worker = engine.llm.worker
        generation = engine.submit(max_tokens=1000)
        await until(lambda: engine.engine.load.running)
        # The worker then never exits, and the next response makes upstream wait for it.
        monkeypatch.setattr(worker.process.stdin, "close", lambda: None)
        engine.llm.background_error = RuntimeError("another rank failed")
        with pytest.raises(EngineError, match="made no progress"):
            await collect(generation)
        assert worker.stopping.is_set()
    await until(lambda: worker.process.poll() is not None)


async def test_a_worker_that_cannot_start_gives_its_reason(tiny_model, monkeypatch):
    def without_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", without_memory)
    with pytest.raises(StartupError, match=r"returned error: CUDA out of memory\. Tried to"):
        async with running("1.2.1", tiny_model):
            pass


async def test_a_request_that_upstream_rejects_harms_no_other(tiny_model, version):
    async with running(version, tiny_model) as engine:
        bystander = engine.submit(max_tokens=50)
        with pytest.raises(InvalidRequestError, match="Token ID out of range"):
            await engine.ask([10**6])
        assert len((await collect(bystander)).tokens) == 50


async def test_idling_and_unconfirmed_aborts_are_not_stalls(tiny_model):
    async with running("1.2.1", tiny_model, stall_timeout=2) as engine:
        engine.llm.args.max_batch_size = 1  # The executor has less room than the engine believes.
        first = engine.submit(max_tokens=1000)
        queued = engine.submit()
        await until(lambda: engine.llm.worker.waiting and engine.engine.load.running)
        queued.close()
        first.close()
        await asyncio.sleep(2.5)
        assert len((await engine.ask()).tokens) == 8


async def test_steps_that_yield_no_token_are_a_stall(tiny_model):
    async with running("1.3.0", tiny_model, stall_timeout=1) as engine:
        worker = engine.llm.worker

        def spin():
            worker._record(contexts=1, context_tokens=12, decoding=1, seconds=0.001)
            for sequence in worker.active:
                sequence.output._send(empty)

        empty = SimpleNamespace(
            tokens=[], logprobs=[], finish_reason=None, stop_reason=None, cached_tokens=0
        )
        worker._step = spin
        with pytest.raises(EngineError, match="made no progress"):
            await asyncio.wait_for(engine.ask(), 20)


async def test_the_watchdog_outlives_a_lack_of_descriptors(tiny_model):
    async with running("1.3.0", tiny_model) as engine:
        process = engine.llm.worker.process
        process.status = lambda: "running"  # The stand-in needs a descriptor for this.
        with no_descriptors():
            await asyncio.sleep(3 * executor.POLL_SECONDS)
        assert len((await engine.ask()).tokens) == 8
        process.kill()
        assert "lost a worker" in str(await asyncio.wait_for(engine.engine.failed(), 20))


async def test_closing_shuts_the_executor_down_and_can_be_repeated(tiny_model):
    async with running("1.3.0", tiny_model) as engine:
        await engine.engine.close()
        assert engine.llm.worker.stopping.is_set()
        assert not engine.llm.worker.thread.is_alive()
