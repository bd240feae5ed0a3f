"""The model runs in the type that is reported, whatever type its checkpoint has."""

import asyncio
import json
import os
import shutil

import pytest

from tests.engines.contract.harness import running
from tests.engines.trtllm.test_startup import refusal


@pytest.mark.parametrize(("flag", "dtype"), [("auto", "bfloat16"), ("float16", "float16")])
async def test_a_float32_checkpoint_serves_adapters_in_16_bits(
    tiny_model, colours, version, flag, dtype
):
    files = {file: file.read_bytes() for file in tiny_model.iterdir()}
    async with running(version, tiny_model, dtype=flag) as engine:
        await engine.ask(adapter=colours["red"])
        assert engine.engine.info.dtype == dtype
        assert {lora.dtype for lora in engine.llm.worker.loras.values()} == {dtype}
    assert not await asyncio.to_thread(os.path.exists, engine.llm.args.model)
    assert {file: file.read_bytes() for file in tiny_model.iterdir()} == files


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"dtype": "auto"}, "float16"),
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"dtype": "auto", "options": {"model_kwargs.dtype": "bfloat16"}}, "bfloat16"),
    ],
    ids=str,
)
async def test_the_flag_overrides_a_16_bit_checkpoint(tiny_model, tmp_path, config, dtype):
    folder = shutil.copytree(tiny_model, tmp_path / "half")
    saved = json.loads((folder / "config.json").read_text())
    del saved["dtype"]
    (folder / "config.json").write_text(json.dumps(saved | {"torch_dtype": "float16"}))
    async with running("1.3.0", folder, **config) as engine:
        assert engine.engine.info.dtype == dtype
        assert {lora.dtype for lora in engine.llm.worker.loras.values()} == {dtype}
        assert (engine.llm.args.model == str(folder)) == (dtype == "float16")


async def test_float32_is_for_the_base_model_alone(tiny_model, version):
    message = await refusal(version, tiny_model, dtype="float32")
    assert f"{version} cannot apply adapters in float32. Use --dtype bfloat16" in message
    async with running(version, tiny_model, dtype="auto", options={"lora_config": None}) as engine:
        assert (engine.engine.info.dtype, engine.llm.args.model) == ("float32", str(tiny_model))


async def test_an_option_cannot_contradict_the_flag(tiny_model):
    options = {"model_kwargs": {"torch_dtype": "bfloat16"}}
    assert "contradicts --dtype float16" in await refusal("1.3.0", tiny_model, options=options)
