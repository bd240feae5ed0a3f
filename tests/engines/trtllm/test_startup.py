import json
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from adapters.errors import AdapterError
from adapters.sources.files import ref_of
from engines.protocol import EngineConfig, Grammar, InvalidRequestError, StartupError
from engines.trtllm.engine import TrtllmEngine
from tests.app.api.pieces import make_piece_model
from tests.engines.contract.harness import PROMPT, running
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle
from tests.support.server import ROOT


async def refusal(version, model, **config):
    with pytest.raises(StartupError) as caught:
        async with running(version, model, **config):
            pass
    return str(caught.value)


def test_importing_the_package_loads_neither_torch_nor_tensorrt_llm():
    code = "import sys, engines.trtllm; print({'torch', 'tensorrt_llm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


async def test_without_the_package_the_error_says_how_to_install_it(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    engine = TrtllmEngine(EngineConfig(model=str(tiny_model)), lambda event: None)
    with pytest.raises(StartupError, match=r"is not installed.*pip install '\.\[trtllm\]'"):
        await engine.start()


@pytest.mark.parametrize("other", ["1.1.0", "1.3.0rc4", "1.4.0"])
async def test_another_release_is_refused(tiny_model, other):
    assert f"TensorRT-LLM {other} is not supported" in await refusal(other, tiny_model)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"device": "cpu"}, "--engine native"),
        ({"deterministic": True}, "--deterministic"),
        ({"quantization": "fp8"}, "already quantised"),
        ({"kv_cache_dtype": "fp8", "options": {"kv_cache_config.dtype": "auto"}}, "contradicts"),
        ({"logprobs_mode": "processed_logprobs"}, "--logprobs-mode processed_logprobs"),
        ({"model_impl": "transformers"}, "--model-impl"),
        ({"hf_overrides": {"rope_theta": 1}}, "--hf-overrides"),
        ({"max_num_batched_tokens": 16}, "--max-num-batched-tokens must be at least 32"),
        ({"adapter_memory": 1000}, "--adapter-memory must hold one adapter"),
        ({"adapter_memory": 9 << 20, "adapter_host_memory": 1 << 20}, "at least --adapter-memory"),
        ({"kv_cache_memory": 32 << 10, "max_model_len": 512}, "KV cache holds 128 tokens"),
        ({"options": {"max_batch_size": 4}}, "use --max-num-seqs"),
        ({"options": {"lora_config": {"max_loras": 4}}}, "use --adapter-memory"),
        ({"options": {"lora_config.max_lora_rank": "big"}}, "takes a positive integer"),
        ({"options": {"lora_config.lora_target_modules": ["q_proj"]}}, "some of attn_q"),
        ({"options": {"sampler_type": "TorchSampler"}}, "sampler_type cannot be set"),
        ({"options": {"cuda_graph_config.max_batch_size": 8}}, "would then give wrong answers"),
        ({"options": {"no_such_argument": 1}}, "no_such_argument"),
    ],
    ids=str,
)
async def test_what_cannot_be_honoured_is_refused_in_one_line(tiny_model, config, words):
    message = await refusal("1.2.1", tiny_model, **config)
    assert words in message and "\n" not in message


async def test_another_tokenizer_reaches_the_constructor(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    async with running("1.3.0", tmp_path / "model", tokenizer=str(tiny_model)) as engine:
        assert engine.llm.args.tokenizer == str(tiny_model)
        assert "guide" not in engine.engine.info.unsupported


async def test_flags_and_options_reach_the_constructor(tiny_model):
    options = {"kv_cache_config": {"dtype": "fp8"}, "lora_config.max_lora_rank": 16}
    flags = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "max_model_len": 300}
    flags |= {"adapter_memory": 1 << 20, "adapter_host_memory": 3 << 20}
    options |= {"cuda_graph_config": {"max_batch_size": 8}}
    async with running("1.3.0", tiny_model, options=options, **flags) as engine:
        args, info = engine.llm.args, engine.engine.info
    assert (args.tensor_parallel_size, args.pipeline_parallel_size, args.max_seq_len) == (2, 2, 300)
    assert (args.kv_cache_config.dtype, args.cuda_graph_config) == ("fp8", {"max_batch_size": 8})
    assert args.kv_cache_config.free_gpu_memory_fraction == 0.9
    slot = 16 * 2 * 7 * 160 * 2  # rank, layers, modules, the widest one's rounded half, bytes
    assert args.lora_config.max_loras == (1 << 20) // slot
    assert args.lora_config.max_cpu_loras == (3 << 20) // slot
    assert (info.name, info.adapter_bytes) == ("TensorRT-LLM 1.3.0", (1 << 20) // slot * slot)


async def test_a_quantised_checkpoint_is_handed_over_as_it_is(tmp_path):
    folder = make_model(tmp_path, dtype="bfloat16")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    async with running("1.2.1", folder, dtype="auto") as engine:
        assert engine.llm.args.model == str(folder)
        assert (engine.engine.info.quantization, engine.engine.info.kv_cache_dtype) == (
            "FP8",
            "auto",
        )


@pytest.mark.parametrize(
    "config", [{"kv_cache_dtype": "fp8"}, {"options": {"kv_cache_config.dtype": "fp8"}}], ids=str
)
async def test_an_fp8_kv_cache_takes_a_byte_for_each_value(tiny_model, version, config):
    async with running(version, tiny_model, kv_cache_memory=64 << 10, **config) as engine:
        args, info = engine.llm.args.kv_cache_config, engine.engine.info
    assert (args.dtype, info.kv_cache_dtype) == ("fp8", "fp8")
    assert args.max_tokens == (64 << 10) // (2 * 2 * 2 * 16)  # K and V, layers, heads, head size


@pytest.mark.parametrize("deterministic", [None, False])
async def test_it_says_why_it_is_not_deterministic(tiny_model, deterministic):
    async with running("1.3.0", tiny_model, deterministic=deterministic) as engine:
        info = engine.engine.info
    assert not info.deterministic and "shares the batch" in info.not_deterministic_because


async def test_the_context_shrinks_to_a_small_kv_cache(tiny_model, version):
    async with running(version, tiny_model, kv_cache_memory=32 << 10) as engine:
        assert engine.engine.info.max_model_len == engine.engine.info.kv_cache_tokens == 128
        with pytest.raises(InvalidRequestError, match="cut the completion short"):
            await engine.ask(list(range(3, 123)), max_tokens=20)


@pytest.mark.parametrize(
    ("played", "lacks"),
    [
        ("1.2.1", {"prompt_logprobs", "top_logprobs"}),
        ("1.3.0", {"prompt_logprobs"}),
        ("1.3.0rc26", {"prompt_logprobs", "seed"}),
    ],
)
async def test_what_a_build_lacks_is_declared_under_its_name(tiny_model, played, lacks):
    async with running(played, tiny_model) as engine:
        unsupported = engine.engine.info.unsupported
    always = {"prompt_top_logprobs", "logprob_token_ids", "classify", "added_tokens"}
    assert unsupported.keys() == lacks | always
    assert all(f"TensorRT-LLM {played} " in reason for reason in unsupported.values())


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
async def test_qwen_adapters_need_release_1_3(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    ref = ref_of("a", make_adapter(model, tmp_path / "a"))
    assert "lora_config=null" in await refusal("1.2.1", model)
    async with running("1.2.1", model, options={"lora_config": None}) as engine:
        engine.check_greedy(Oracle(model), PROMPT, (await engine.ask()).choices[0])
        with pytest.raises(AdapterError, match="turned adapters off"):
            await engine.ask(adapter=ref)
    async with running("1.3.0", model) as engine:
        answer = await engine.ask(adapter=ref, logprobs=0)
        engine.check_greedy(Oracle(model, ref.path), PROMPT, answer.choices[0])


async def test_mistral_gets_attention_adapters_and_refuses_those_it_would_skip(tmp_path, version):
    model = make_model(tmp_path / "model", "mistral")
    whole = ref_of("whole", make_adapter(model, tmp_path / "whole"))
    part = ref_of("part", make_adapter(model, tmp_path / "part", target_modules=["v_proj"]))
    async with running(version, model) as engine:
        answer = await engine.ask(adapter=part, logprobs=0)
        engine.check_greedy(Oracle(model, part.path), PROMPT, answer.choices[0])
        with pytest.raises(AdapterError, match=r"would not apply LoRA on mlp\..* mistral"):
            await engine.ask(adapter=whole)


async def test_guides_on_a_sentencepiece_model_work_or_are_refused_up_front(tmp_path):
    guide = Grammar("lark", r"""start: "{" /[ab]/ "\"key\"" /[ab]/""")
    async with running("1.2.1", make_piece_model(tmp_path)) as engine:
        answer = await engine.ask_or_refused(guide=guide, max_tokens=20)
        assert (answer is None) == ("guide" in engine.engine.info.unsupported)
        assert (answer is None) == metadata.version("llguidance").startswith("0.7.")
        assert answer is None or answer.choices[0].finish_reason == "stop"


async def test_another_family_is_served_without_adapters(tmp_path, colours):
    model = make_model(tmp_path, "gemma")
    async with running("1.3.0", model) as engine:
        engine.check_greedy(Oracle(model), PROMPT, (await engine.ask()).choices[0])
        with pytest.raises(AdapterError, match="not on gemma"):
            await engine.engine.load_adapter(colours["red"])


async def test_a_prebuilt_engine_runs_within_what_it_was_built_for(prebuilt, tiny_model, colours):
    async with running("1.2.1", prebuilt) as engine:
        info = engine.engine.info
        assert (info.max_model_len, info.max_num_seqs, info.max_num_batched_tokens) == (256, 8, 128)
        assert "guide" in info.unsupported
        answer = await engine.ask(adapter=colours["green"])
        engine.check_greedy(Oracle(tiny_model, colours["green"].path), PROMPT, answer.choices[0])
        with pytest.raises(AdapterError, match="rank 20"):
            await engine.ask(adapter=colours["blue"])
        with pytest.raises(InvalidRequestError, match="gather_generation_logits=true"):
            await engine.ask(logprobs=0)
        with pytest.raises(InvalidRequestError, match="max_num_tokens"):
            await engine.ask([5] * 200)
    assert "at most 8" in await refusal("1.2.1", prebuilt, max_num_seqs=9)
    assert "without an FP8 KV cache" in await refusal("1.2.1", prebuilt, kv_cache_dtype="fp8")
    assert "no longer runs prebuilt engines" in await refusal("1.3.0", prebuilt)


async def test_a_prebuilt_engine_without_the_plugin_refuses_adapters(prebuilt, colours, tmp_path):
    folder = shutil.copytree(prebuilt, tmp_path / "plain")
    config = json.loads((folder / "config.json").read_text())
    config["build_config"]["plugin_config"]["lora_plugin"] = None
    (folder / "config.json").write_text(json.dumps(config))
    async with running("1.2.1", folder) as engine:
        with pytest.raises(AdapterError, match="--lora_plugin"):
            await engine.ask(adapter=colours["red"])
