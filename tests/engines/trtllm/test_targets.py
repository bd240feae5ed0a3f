"""On every family, shape and split, an adapter matches PEFT or is refused with the cause."""

import pytest

from adapters.errors import AdapterError
from adapters.sources.files import ref_of
from tests.engines.contract.harness import PROMPT, running
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle

QKV = ["q_proj", "k_proj", "v_proj"]
ATTENTION = [*QKV, "o_proj"]
EXPERTS = {"num_experts_per_tok": 2}
FAMILIES = {
    "gemma3_text": ({"tie_word_embeddings": True}, "all-linear"),
    "phi3": ({"pad_token_id": 0}, "all-linear"),
    "starcoder2": ({}, ATTENTION),
    "gpt_oss": (EXPERTS | {"num_local_experts": 2}, ATTENTION),
    "mixtral": (EXPERTS | {"num_local_experts": 2}, ATTENTION),
    "qwen3_moe": (EXPERTS | {"num_experts": 2, "moe_intermediate_size": 32}, ATTENTION),
}
"""The config of each tiny model, and the modules on which upstream applies LoRA."""


@pytest.fixture
def lora_on(tmp_path_factory):
    def make(model, modules):
        folder = tmp_path_factory.mktemp("adapter")
        return ref_of("a", make_adapter(model, folder, target_modules=modules))

    return make


async def check_matches_peft(engine, model, ref):
    [choice] = (await engine.ask(adapter=ref, logprobs=0)).choices
    engine.check_greedy(Oracle(model, ref.path), PROMPT, choice)
    base = Oracle(model).logprobs(PROMPT, choice.tokens)
    assert [entry.logprob for entry in choice.logprobs] != pytest.approx(base, abs=0.05)


@pytest.mark.parametrize("version", [pytest.param("1.2.1", marks=pytest.mark.external), "1.3.0"])
@pytest.mark.parametrize("family", FAMILIES)
async def test_further_families_match_peft(tmp_path, lora_on, version, family):
    config, modules = FAMILIES[family]
    model = make_model(tmp_path, family, **config)
    ref = lora_on(model, modules)
    async with running(version, model) as engine:
        if version == "1.2.1" and family in ("mixtral", "qwen3_moe"):
            with pytest.raises(AdapterError, match=r"1\.2\.1 ignores adapters.*TensorRT-LLM 1\.3"):
                await engine.ask(adapter=ref)
        else:
            await check_matches_peft(engine, model, ref)
        if family == "starcoder2":
            with pytest.raises(AdapterError, match=r"would not apply LoRA on mlp\.c_fc"):
                await engine.ask(adapter=lora_on(model, ["c_fc"]))


async def test_a_family_that_drops_adapters_is_served_without_them(tmp_path, lora_on):
    model = make_model(tmp_path, "nemotron")
    async with running("1.3.0", model) as engine:
        engine.check_greedy(Oracle(model), PROMPT, (await engine.ask()).choices[0])
        with pytest.raises(AdapterError, match=r"not on nemotron\. Use --engine native"):
            await engine.ask(adapter=lora_on(model, QKV))


async def test_an_o_proj_that_is_not_square_needs_release_1_3(tmp_path, lora_on):
    model = make_model(tmp_path, head_dim=32)
    whole = lora_on(model, "all-linear")
    named = {"lora_config.lora_target_modules": ["attn_q", "attn_dense"]}
    async with running("1.2.1", model, options=named) as engine:
        assert "attn_dense" not in engine.llm.args.lora_config.lora_target_modules
    async with running("1.2.1", model) as engine:
        await check_matches_peft(engine, model, lora_on(model, [*QKV, "down_proj"]))
        with pytest.raises(AdapterError, match=r"1\.2\.1 would not .*o_proj.*1\.3 has fixed"):
            await engine.ask(adapter=whole)
    async with running("1.3.0", model) as engine:
        await check_matches_peft(engine, model, whole)


async def test_more_gpus_than_kv_heads_leave_out_q_k_and_v(tiny_model, colours, lora_on, version):
    flags = {"tensor_parallel_size": 4, "kv_cache_memory": 64 << 10}
    async with running(version, tiny_model, **flags) as engine:
        await check_matches_peft(engine, tiny_model, lora_on(tiny_model, ["o_proj", "up_proj"]))
        with pytest.raises(AdapterError, match="--tensor-parallel-size divides the model's 2 KV"):
            await engine.ask(adapter=colours["red"])
        # Each GPU has K and V for two layers and one whole head of 16 values.
        assert engine.engine.info.kv_cache_tokens == (64 << 10) // (2 * 2 * 16 * 2)


async def test_adapters_need_a_pipeline_of_equal_stages(tmp_path, lora_on):
    model = make_model(tmp_path, num_hidden_layers=3)
    ref = lora_on(model, "all-linear")
    async with running("1.3.0", model, pipeline_parallel_size=3) as engine:
        await check_matches_peft(engine, model, ref)
    options = {"loraplex.adapter_leak_bytes": 1 << 30, "lora_config.max_lora_rank": 8}
    async with running("1.3.0", model, pipeline_parallel_size=2, options=options) as engine:
        engine.check_greedy(Oracle(model), PROMPT, (await engine.ask()).choices[0])
        with pytest.raises(AdapterError, match="--pipeline-parallel-size that divides 3"):
            await engine.ask(adapter=ref)


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        ({"pipeline_parallel_size": 2}, {"pp_partition": [2, 0]}, "no pp_partition"),
        ({"tensor_parallel_size": 2}, {"enable_attention_dp": True}, "under enable_attention_dp"),
        (
            {"tensor_parallel_size": 4},
            {"lora_config.lora_target_modules": ["attn_q"]},
            "none of lora_target_modules: it mis-sizes",
        ),
    ],
)
async def test_other_splits_serve_the_base_model(tiny_model, colours, flags, options, words):
    async with running("1.3.0", tiny_model, options=options, **flags) as engine:
        assert engine.llm.args.lora_config is None
        with pytest.raises(AdapterError, match=words):
            await engine.ask(adapter=colours["red"])


async def test_a_large_fp8_llama_serves_adapters_on_two_gpus_of_1_2(tmp_path, lora_on):
    sizes = {"hidden_size": 4160, "intermediate_size": 32, "num_hidden_layers": 1}
    model = make_model(tmp_path, dtype="float16", initializer_range=0.02, **sizes)
    (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    async with running("1.2.1", model, tensor_parallel_size=2) as engine:
        await check_matches_peft(engine, model, lora_on(model, ["down_proj"]))
