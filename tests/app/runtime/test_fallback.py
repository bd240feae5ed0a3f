"""`--engine auto` on a machine that has TensorRT-LLM, which the stand-in plays."""

import sys
from contextlib import asynccontextmanager

import pytest

from adapters.sources.files import ref_of
from app.cli.serve import make_engine
from engines import trtllm
from engines.protocol import EngineConfig, Request, Sampling, StartupError
from tests.engines.contract.harness import PROMPT, collect
from tests.engines.trtllm import standin
from tests.support.models import make_adapter, make_model


@pytest.fixture(autouse=True)
def a_gpu_is_visible(monkeypatch):
    monkeypatch.setattr(trtllm, "is_available", lambda: True)


@asynccontextmanager
async def started(model, choice="auto", *, check_first=False, **flags):
    config = EngineConfig(model=str(model), eos_token_ids=(2,), **flags)
    engine = make_engine(choice, config, lambda event: None)
    try:
        if check_first:
            await engine.check_config()
        await engine.start()
        yield engine
    finally:
        await engine.close()


async def answers(engine, folder):
    sampling = Sampling(max_tokens=2, temperature=0)
    adapter = ref_of(folder.name, folder)
    request = Request(prompts=(PROMPT,), seeds=(0,), sampling=sampling, adapter=adapter)
    answer = await collect(engine.generate(request))
    return len(answer.tokens) == 2 and adapter.version in engine.residents


async def test_tensorrt_llm_is_preferred(tiny_model, tiny_adapters):
    with standin.installed("1.2.1"):
        async with started(tiny_model) as engine:
            assert engine.info.name == "TensorRT-LLM 1.2.1"
            assert await answers(engine, tiny_adapters / "red")


@pytest.mark.parametrize(
    ("version", "family", "check_first", "reason"),
    [
        ("1.4.0", "llama", True, "1.4.0 is not supported"),
        ("1.3.0", "olmo2", False, "serves no adapters on this model"),
    ],
)
async def test_the_native_engine_takes_over(version, family, check_first, reason, tmp_path, caplog):
    model = make_model(tmp_path / "model", family)
    options = {"lora_config.max_lora_rank": 8}
    with standin.installed(version):
        async with started(model, check_first=check_first, options=options) as engine:
            assert engine.info.name == "native"
            assert await answers(engine, make_adapter(model, tmp_path / "adapter"))
    (warning,) = [r.getMessage() for r in caplog.records if "instead of" in r.getMessage()]
    assert reason in warning


async def test_if_neither_engine_can_serve_both_say_why(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm.llmapi", None)
    monkeypatch.syspath_prepend(standin.FOLDER)
    with pytest.raises(StartupError, match=r"cannot be imported.*native engine: .*--max-model-len"):
        async with started(tiny_model, max_model_len=10**6):
            pass


@pytest.mark.parametrize(
    "flags",
    [
        {"choice": "trtllm"},
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"options": {"disable_overlap_scheduler": True}},
    ],
    ids=str,
)
async def test_a_flag_that_needs_tensorrt_llm_stops_the_fallback(tiny_model, flags):
    refused = pytest.raises(StartupError, match=r"^TensorRT-LLM 1\.4\.0 is not supported")
    with standin.installed("1.4.0"), refused:
        async with started(tiny_model, **flags):
            pass
