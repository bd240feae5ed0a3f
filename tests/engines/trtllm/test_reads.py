"""A read that hangs, or fails through the server's fault, harms neither its adapter nor others."""

import asyncio
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources.files import SAFETENSORS, ref_of
from engines.protocol import AdapterRead
from engines.trtllm import normalise, reads
from tests.adapters.hung import hanging, no_descriptors
from tests.engines.contract.harness import running, until
from tests.support.models import make_adapter


@pytest.fixture
def twins(colours, tmp_path):
    """Returns references to some copies of an adapter, and their weights files."""

    def make(count):
        folders = [shutil.copytree(colours["red"].path, tmp_path / str(n)) for n in range(count)]
        return [ref_of(f.name, f) for f in folders], [f / SAFETENSORS for f in folders]

    return make


def reader_threads():
    return sum(thread.name == "trtllm-reader" for thread in threading.enumerate())


async def test_hung_reads_fail_at_the_deadline_and_others_load(
    tiny_model, colours, twins, monkeypatch
):
    monkeypatch.setattr(reads, "SLOW_SECONDS", 0.05)
    refs, files = twins(reads.READERS + 2)
    async with running("1.3.0", tiny_model, adapter_read_timeout=3) as engine:
        with hanging(*files):
            hung = [asyncio.create_task(engine.ask(adapter=ref)) for ref in refs * 3]
            await engine.ask(adapter=colours["green"], max_tokens=1)
            assert not any(task.done() for task in hung)
            for task in hung:
                with pytest.raises(AdapterUnavailableError, match="--adapter-read-timeout"):
                    await task
            threads = reader_threads()
            for ref in refs:
                with pytest.raises(AdapterUnavailableError):
                    await engine.ask(adapter=ref)
            await engine.ask(adapter=colours["blue"], max_tokens=1)
            assert reader_threads() <= threads + 1
        await until(lambda: reader_threads() <= threads - len(refs) + 2)
        assert not any(read.error for read in await engine.events(AdapterRead))
        assert len((await engine.ask(adapter=refs[0])).tokens) == 8


async def test_hung_reads_hold_a_bounded_number_of_threads(tiny_model, twins, monkeypatch):
    monkeypatch.setattr(reads, "MAX_THREADS", 2)
    refs, files = twins(3)
    async with running("1.3.0", tiny_model, adapter_read_timeout=0.2) as engine:
        with hanging(*files) as opened:
            asked = (engine.ask(adapter=ref) for ref in refs)
            errors = await asyncio.gather(*asked, return_exceptions=True)
            assert {type(error) for error in errors} == {AdapterUnavailableError}
            await until(lambda: opened() == 2)
            assert "2 reads of other adapters" in str(errors[2])


def test_a_hung_read_does_not_keep_the_process_alive():
    script = """
import asyncio, pathlib, threading, types
from engines.trtllm import reads

async def main():
    reads.write_normalised = lambda *_: threading.Event().wait()
    ref = types.SimpleNamespace(version="v", parts=())
    async with reads.Reads(None, pathlib.Path(), 0.01).read(ref):
        pass

asyncio.run(main())
"""
    root = Path(__file__).parents[3]
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, timeout=120
    )
    assert b"AdapterUnavailableError" in ended.stderr


async def test_running_out_of_descriptors_is_not_the_adapters_fault(
    tiny_model, colours, monkeypatch
):
    def without_descriptors(call):
        def starved(*arguments):
            with no_descriptors():
                return call(*arguments)

        return starved

    async with running("1.3.0", tiny_model) as engine:
        # The stand-in needs a descriptor to look at its worker's process.
        engine.llm.worker.process.status = lambda: "running"
        for stage in ("read_ranks", "read_adapter", "write_peft"):
            with monkeypatch.context() as patch:
                patch.setattr(normalise, stage, without_descriptors(getattr(normalise, stage)))
                with pytest.raises(AdapterUnavailableError, match="open files"):
                    await engine.ask(adapter=colours["red"])
        assert not await engine.events(AdapterRead)
        assert len((await engine.ask(adapter=colours["red"])).tokens) == 8


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("lora_config.max_lora_rank", 16),
        ("loraplex.adapter_folder_bytes", 50_000),
        ("loraplex.adapter_leak_bytes", 100_000),
    ],
)
async def test_what_can_never_fit_is_refused_from_its_header_once(
    tiny_model, tmp_path, monkeypatch, option, value
):
    monkeypatch.setattr(normalise, "read_ranks", headers := Mock(wraps=normalise.read_ranks))
    monkeypatch.setattr(normalise, "read_adapter", whole := Mock(wraps=normalise.read_adapter))
    wide = ref_of("a", make_adapter(tiny_model, tmp_path, r=32))
    async with running("1.3.0", tiny_model, options={option: value}) as engine:
        for _ in range(3):
            with pytest.raises(AdapterError, match=option):
                await engine.ask(adapter=wide)
        assert (headers.call_count, whole.call_count) == (1, 0)
        narrow = ref_of("a", make_adapter(tiny_model, tmp_path, r=8))
        assert len((await engine.ask(adapter=narrow)).tokens) == 8
