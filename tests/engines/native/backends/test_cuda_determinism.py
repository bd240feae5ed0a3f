"""When the GPU's back end promises the same bits, and the start-up check of that promise."""

from dataclasses import replace

import pytest
import torch

from engines.native.backends.cuda.determinism import broken_because, declined_because
from engines.protocol import EngineConfig
from tests.engines.native.backends.cuda_bench import Bench

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from lanes that are masked


@pytest.mark.parametrize(
    ("format", "dtype", "flag", "reason"),
    [
        (None, torch.bfloat16, None, None),
        ("fp8-block", torch.bfloat16, None, None),
        (None, torch.bfloat16, False, "--no-deterministic is given"),
        (None, torch.float32, None, "float32 would be slower; --deterministic asks for it"),
        ("nf4", torch.float16, None, "4-bit weights would be slower; --deterministic asks for it"),
        ("nf4", torch.float16, True, None),
    ],
)
def test_the_default_is_deterministic_where_that_is_cheap(format, dtype, flag, reason, tmp_path):
    weights = Bench(tmp_path, "plain", dtype, format=format).weights
    assert declined_because(EngineConfig(model="", deterministic=flag), weights) == reason


@torch.inference_mode()
def test_the_check_names_an_op_whose_bits_depend_on_the_batch(tmp_path, monkeypatch):
    bench = Bench(tmp_path, "plain", torch.float16)
    bench.kv_cache.max_length = 40
    calls = [call for call in bench.calls if call.op == "norm"]
    assert broken_because(calls, bench.ops, bench.kv_cache, bench.adapters[1]) is None

    norm = bench.ops.norm

    def norm_by_size(x, layer, batch):
        return norm(x, replace(layer, spec=replace(layer.spec, eps=1e-3 * (len(x) > 1))), batch)

    monkeypatch.setattr(bench.ops, "norm", norm_by_size)
    reason = broken_because(calls, bench.ops, bench.kv_cache, bench.adapters[1])
    assert reason == "on this card norm rounds a row differently in a batch of 1"
