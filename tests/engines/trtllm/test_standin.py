"""The stand-in has the faults that the engine works around, so passing on it means something."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.engines.contract.harness import PROMPT
from tests.engines.trtllm import standin
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle

LORA = {"lora_target_modules": ["attn_q", "attn_k", "attn_v"], "max_cpu_loras": 4}
QKV = ["q_proj", "k_proj", "v_proj"]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Upstream applies adapters only to a checkpoint of 16 bits."""
    return make_model(tmp_path_factory.mktemp("half"), dtype="float16")


@asynccontextmanager
async def bare(model, **arguments):
    """Yields a function that asks release 1.2 directly."""
    with standin.installed("1.2.1") as package:
        arguments = {"lora_config": LORA} | arguments
        llm = await asyncio.to_thread(package.LLM, str(model), **arguments)

    async def ask(lora=None, **params):
        request = lora and package.llmapi.LoRARequest("name", 1, str(lora))
        params = package.SamplingParams(max_tokens=8, **params)
        output = llm.generate_async(PROMPT, params, lora_request=request, streaming=True)
        return (await output.aresult()).outputs[0].token_ids

    try:
        yield ask
    finally:
        await asyncio.to_thread(llm.shutdown)


async def test_unknown_keywords_are_rejected(tiny_model):
    with pytest.raises(ValueError, match="max_num_seqs"):
        async with bare(tiny_model, max_num_seqs=4):
            pass


async def test_the_default_sampler_ignores_seeds(tiny_model):
    async with bare(tiny_model) as ask:
        assert await ask(temperature=1.0, seed=1) != await ask(temperature=1.0, seed=1)


async def test_a_reused_id_serves_the_old_weights(tiny_model, tmp_path):
    old, new = (
        make_adapter(tiny_model, tmp_path / s, seed=len(s), target_modules=QKV) for s in ("a", "bb")
    )
    async with bare(tiny_model, cuda_graph_config=None) as ask:
        assert await ask(old) == await ask(new) == Oracle(tiny_model, old).greedy(PROMPT, 8)


@pytest.mark.parametrize(
    ("arguments", "lora"),
    [({}, {}), ({"cuda_graph_config": None}, {"alpha_pattern": {"v_proj": 128}})],
    ids=["graphs", "alpha_pattern"],
)
async def test_some_adapters_are_silently_wrong(tiny_model, tmp_path, arguments, lora):
    make_adapter(tiny_model, tmp_path, target_modules=QKV, strength=0.1, **lora)
    async with bare(tiny_model, **arguments) as ask:
        assert await ask(tmp_path) != Oracle(tiny_model, tmp_path).greedy(PROMPT, 8)


@pytest.mark.parametrize(
    ("sizes", "arguments", "is_right"),
    [
        ({}, {}, True),
        ({"head_dim": 32}, {}, False),
        ({}, {"tensor_parallel_size": 4}, False),
        ({"num_hidden_layers": 3}, {"pipeline_parallel_size": 2}, False),
    ],
    ids=["plain", "o_proj", "KV heads", "stages"],
)
async def test_some_shapes_and_splits_are_silently_wrong(tmp_path, sizes, arguments, is_right):
    model = make_model(tmp_path / "model", dtype="float16", **sizes)
    lora = make_adapter(model, tmp_path / "lora", target_modules=[*QKV, "o_proj"], strength=0.1)
    targets = LORA | {"lora_target_modules": [*LORA["lora_target_modules"], "attn_dense"]}
    async with bare(model, cuda_graph_config=None, lora_config=targets, **arguments) as ask:
        assert (await ask(lora) == Oracle(model, lora).greedy(PROMPT, 8)) == is_right


async def test_an_adapter_with_gaps_breaks_the_forward_pass(tiny_model, tmp_path):
    make_adapter(tiny_model, tmp_path, target_modules=QKV, layers_to_transform=[0])
    async with bare(tiny_model) as ask:
        with pytest.raises(RuntimeError, match="layer without LoRA"):
            await ask(tmp_path)
