"""A model is served exactly or refused with its model_type and the reason. It is never wrong."""

import json

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

from engines.native.build import prepare
from engines.native.models.replacements import AdaptedLinear
from engines.protocol import EngineConfig, StartupError
from tests.engines.native.driver import Driver, random_tokens
from tests.engines.native.models.families import make_family
from tests.support.models import make_adapter
from tests.support.oracle import Oracle
from tests.support.server import Server

INTERFACE = "attention interface"
STATE = "state cannot be paged"


def refusal(folder, **flags):
    """The folder has a config, and no weights."""
    with pytest.raises(StartupError) as caught:
        prepare(EngineConfig(model=str(folder), device="cpu", **flags), print, print)
    return str(caught.value)


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("falcon", {}, INTERFACE),
        ("gptj", {}, INTERFACE),
        ("bloom", {}, INTERFACE),
        ("rwkv", {}, INTERFACE),
        ("mamba", {}, STATE),
        ("falcon_h1", {}, STATE),
        ("qwen3_next", {}, STATE),
        ("olmo_hybrid", {}, STATE),
        ("lfm2", {"num_hidden_layers": 2, "full_attn_idxs": [1]}, STATE),
        ("dbrx", {"attn_config": {"rope_theta": 1e4}}, "mixture of experts"),
        ("gpt_oss", {}, "mixture of experts"),
        ("deepseek_v32", {}, "does not run with paged attention"),  # Its attention is sparse.
        ("t5", {}, "not a decoder-only language model"),
        ("bert", {}, "neither causal nor a sliding window"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal nor a sliding"),
        ("llama4_text", {"moe_layers": []}, "attn_temperature_tuning"),
        ("llama4_text", {"moe_layers": [], "attn_temperature_tuning": False}, "neither causal"),
        ("gemma", {"head_dim": 1024}, "the limit is 512"),
    ],
)
def test_a_model_that_cannot_be_paged_is_refused_from_its_config(
    model_type, config, reason, tmp_path
):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"the installed transformers has no {model_type}")
    AutoConfig.for_model(model_type, **config).save_pretrained(tmp_path)
    message = refusal(tmp_path)
    assert f"model_type='{model_type}" in message and reason in message


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        ({"model_type": "novel"}, {}, "does not know it"),
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "a.B"}}, {}, "needs code"),
        ({"architectures": ["B"], "auto_map": {"AutoModelForCausalLM": "a.B"}}, {}, "needs code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "does not generate text"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quantization_config"),
        ({"hidden_act": "no such thing"}, {}, "transformers cannot build it"),
        ({"hidden_act": "gelu"}, {"model_impl": "fused"}, "hidden_act='gelu'"),
        ({"partial_rotary_factor": 0.5}, {"model_impl": "fused"}, "partial_rotary_factor"),
        ({"model_type": "olmo2"}, {"model_impl": "fused"}, "has no fused decoder"),
        ({"model_type": "olmo2"}, {"deterministic": True}, "Leave out --deterministic"),
        ({}, {"hf_overrides": {"num_hidden_layers": "many"}}, "num_hidden_layers|TypeError"),
    ],
)
def test_a_config_is_refused_with_the_reason(tiny_model, tmp_path, change, flags, words):
    config = json.loads((tiny_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    message = refusal(tmp_path, **flags)
    assert any(part in message for part in words.split("|")) and "\n" not in message


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_mixes_positions_outside_attention_fails_the_proof(
    dtype, device, tmp_path, monkeypatch
):
    forward = Olmo2MLP.forward

    def with_token_shift(self, x):
        return forward(self, x + torch.nn.functional.pad(x, (0, 0, 1, -1)))

    monkeypatch.setattr(Olmo2MLP, "forward", with_token_shift)
    with pytest.raises(StartupError, match=r"model_type='olmo2'.* without an adapter disagree"):
        Driver(make_family("olmo2", tmp_path), device=device, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_on_which_adapters_would_be_lost_fails_the_proof(dtype, tmp_path, monkeypatch):
    def base_only(self, x):
        return self.linear.weight.matmul(x, self.bias)

    monkeypatch.setattr(AdaptedLinear, "forward", base_only)
    with pytest.raises(StartupError, match=r"model_type='olmo2'.* with an adapter disagree"):
        Driver(make_family("olmo2", tmp_path), dtype=dtype)


def test_the_proof_fits_the_smallest_limits(tmp_path):
    model, prompt = make_family("phi3", tmp_path), random_tokens(5)
    engine = Driver(model, max_num_seqs=1, max_num_batched_tokens=2, kv_cache_memory=9000)
    answer = engine.one(prompt)
    assert engine.info.kv_cache_tokens == 16
    Oracle(model).check_greedy(prompt, answer.tokens, answer.logprobs)


@pytest.mark.gpu
def test_code_that_cannot_be_captured_runs_eagerly_and_says_so(tmp_path, monkeypatch, capsys):
    forward = Olmo2MLP.forward

    def waits_for_the_device(self, x):
        x.sum().item()
        return forward(self, x)

    monkeypatch.setattr(Olmo2MLP, "forward", waits_for_the_device)
    model, prompt = make_family("olmo2", tmp_path / "model"), random_tokens(40)
    engine, adapter = Driver(model, device="cuda"), make_adapter(model, tmp_path / "adapter")
    assert engine.info.cuda_graphs is False and "Running eagerly" in capsys.readouterr().out
    answer = engine.one(prompt, adapter)
    Oracle(model, adapter).check_greedy(prompt, answer.tokens, answer.logprobs)


def test_a_server_refuses_in_one_line_without_a_traceback(tiny_model, tmp_path):
    for file in tiny_model.glob("tokenizer*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    AutoConfig.for_model("falcon").save_pretrained(tmp_path)
    server = Server(tmp_path)
    try:
        assert server.process.wait(120) == 1
        assert "model_type='falcon'" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log
    finally:
        server.stop()
