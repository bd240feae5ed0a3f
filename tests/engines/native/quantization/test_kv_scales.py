"""--kv-cache-dtype fp8: the checkpoint's scales, the budget, and the proof's allowance."""

import pytest
import torch

from engines.native.build import prepare
from engines.native.models.config import read_config
from engines.native.models.loader import load_model, open_tensors
from engines.native.proof import Proof
from engines.native.quantization.kv_scales import read_kv_scales, take_attention_scales
from engines.protocol import EngineConfig, StartupError
from tests.engines.native.driver import Driver
from tests.engines.native.models.families import make_family
from tests.engines.native.models.test_checkpoints import copy_with
from tests.engines.native.models.test_refusals import refusal
from tests.engines.native.quantization.checks import (
    PROMPT,
    both_decoders,
    check_answers,
    mean_error,
)

ATTENTION = "model.layers.1.self_attn"


def scales_of(folder, stored):
    model = read_config(EngineConfig(model=str(folder)))
    tensors = {name: torch.tensor(value) for name, value in stored.items()}
    scales = take_attention_scales(tensors, model.spec)
    assert not tensors
    return read_kv_scales(scales, model.spec, model.trace.attention_by_layer)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, {}),
        ({"k_scale": [0.5], "v_scale": [2.0], "q_scale": [3.0]}, {1: (0.5, 2.0)}),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, {1: (0.5, 2.0)}),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 2.0}, {1: (0.5, 2.0)}),
        ({"kv_scale": 0.25}, {1: (0.25, 0.25)}),
    ],
)
def test_scales_are_found_under_each_writers_names(tiny_model, stored, expected):
    assert scales_of(tiny_model, {f"{ATTENTION}.{n}": stored[n] for n in stored}) == expected


def test_a_towers_scales_are_left_out(tmp_path):
    stored = {
        "language_model.model.layers.0.self_attn.kv_scale": 0.5,
        "vision_tower.vision_model.encoder.layers.0.self_attn.kv_scale": 4.0,
    }
    assert scales_of(make_family("gemma3 with vision", tmp_path), stored) == {0: (0.5, 0.5)}


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"k_scale": [[[0.5]], [[0.5]]], "v_scale": 1.0}, r"k_scale is \(2, 1, 1\)"),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.0}, "v_scale is 0.0"),
        ({"kv_scale": float("nan")}, "kv_scale is nan"),
        ({"k_scale": 0.5}, "layer 1 has no v_scale"),
    ],
)
def test_bad_scales_matter_only_with_the_flag(tiny_model, tmp_path, stored, named):
    scales = {f"{ATTENTION}.{name}": torch.tensor(value) for name, value in stored.items()}
    model = copy_with(tiny_model, tmp_path / "model", lambda found: found | scales)
    with pytest.raises(StartupError, match=named):
        Driver(model, kv_cache_dtype="fp8")
    check_answers(Driver(model), tiny_model)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "int"}}, "INT8"),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_scales_for_another_cache_matter_only_with_the_flag(tiny_model, tmp_path, settings, named):
    model = copy_with(tiny_model, tmp_path / "model", quantization_config=settings)
    assert named in refusal(model, kv_cache_dtype="fp8")
    engine = Driver(model)
    assert engine.info.quantization is None and not engine.info.weights_expanded
    check_answers(engine, tiny_model)


def test_a_value_takes_one_byte_and_the_c_kernels_stand_aside(tiny_model):
    flags = {"model": str(tiny_model), "device": "cpu", "dtype": "float32"}
    wide, narrow = (
        prepare(EngineConfig(kv_cache_memory=2**20, kv_cache_dtype=kind, **flags), print, print)
        for kind in ("auto", "fp8")
    )
    assert narrow.split_memory().pages == 4 * wide.split_memory().pages
    assert narrow.library is None


def test_a_gpu_without_fp8_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr("engines.native.build.choose_device", lambda *_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA A100")
    assert "8.9 or more, which NVIDIA A100 lacks" in refusal(tiny_model, kv_cache_dtype="fp8")


@both_decoders
def test_the_cache_is_rounded_with_the_checkpoints_scales(original, tmp_path, model_impl):
    def error(scale):
        scales = {f"{ATTENTION}.kv_scale": torch.tensor(scale)}
        model = copy_with(original, tmp_path / str(scale), lambda found: found | scales)
        engine = Driver(model, kv_cache_dtype="fp8", model_impl=model_impl)
        assert engine.info.kv_cache_dtype == "fp8" and engine.info.quantization is None
        return mean_error(engine.one(PROMPT, max_tokens=16), original)

    assert 1e-4 < error(0.05) < 0.05
    # With a scale this large, every key and value of the layer is rounded to zero.
    assert error(1e6) > 0.1


@both_decoders
def test_adapters_on_a_quantised_base_can_have_an_fp8_cache(quantized, adapters, model_impl):
    model, plain = quantized("nf4-double")
    engine = Driver(model, kv_cache_dtype="fp8", model_impl=model_impl, keep_quantized=True)
    for adapter in adapters:
        cold, cached = (engine.one(PROMPT, adapter, max_tokens=16) for _ in range(2))
        assert cached.summary.cached_tokens
        assert all(mean_error(answer, plain, adapter) < 0.05 for answer in (cold, cached))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "opt", "gemma4", "minicpm3"])
@torch.inference_mode()
def test_the_proof_allows_for_the_rounding_of_the_cache(tmp_path, family):
    config = EngineConfig(model=str(make_family(family, tmp_path)), device="cpu")
    setup = prepare(config, print, print)
    loaded = load_model(open_tensors(tmp_path), setup.model, torch.float32, print)
    for scales, low, high in ((None, 0, 0), ({}, 0.002, 0.4)):
        proof = Proof(loaded, [], setup.model, setup.split_memory(), scales)
        assert all(low <= case.rounding <= high for case in proof._cases)
