"""Each kernel against its PyTorch op: interpreted on the CPU, and for real where there is a GPU."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from engines.native.backends import selfcheck
from engines.native.backends.cuda import buckets
from engines.native.backends.cuda.buckets import Buckets, bucket_sizes
from engines.native.backends.cuda.ops import CudaOps
from engines.native.backends.cuda.sampler import CudaSampler
from engines.native.backends.cuda.tuning import tune
from engines.native.backends.op_calls import list_op_calls
from engines.native.lora.arena import Arena
from engines.protocol import StartupError
from tests.engines.native.backends.decoders import load_decoder
from tests.engines.native.backends.spans import on_shuffled_pages
from tests.engines.native.models.families import FAMILIES
from tests.support.models import make_model
from tests.support.server import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from lanes that are masked

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
SHAPES = {
    "plain": ("qwen2", {"intermediate_size": 640, "num_hidden_layers": 1}),
    "normed heads": ("qwen3", {"head_dim": 32, "num_hidden_layers": 1}),
    "odd sizes and a window": (
        "mistral",
        {
            "head_dim": 24,
            "hidden_size": 72,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "intermediate_size": 100,
            "sliding_window": 70,
        },
    ),
}
for name in "gemma3", "gemma2", "gemma4", "gemma4, heads of 512", "granite with sinks", "phi":
    SHAPES[name] = FAMILIES[name][1:]


class Bench:
    @torch.inference_mode()
    def __init__(self, folder, shape, dtype=torch.float32, **tuning):
        family, config = SHAPES[shape]
        decoder, self.kv_cache = load_decoder(
            make_model(folder, family, **config), DEVICE, dtype, 64
        )
        self.weights, self.calls = decoder.weights, list_op_calls(decoder)
        self.arena = Arena(self.weights, 2**23)
        trials = selfcheck.trial_adapters(self.calls, self.weights)
        self.adapters = [self.arena.put(trial) for trial in trials]
        usual = partial(
            tune,
            kv_heads=self.kv_cache.attentions[0].spec.kv_heads,
            deterministic=False,
            hopper=GPU and torch.cuda.get_device_capability() >= (9, 0),
            float32=GPU and dtype == torch.float32,  # Small tiles only slow the interpreter.
        )
        sizes = bucket_sizes(320)
        self.buckets = Buckets(
            self.weights, self.kv_cache, sizes, 16, lambda rows: replace(usual(rows), **tuning)
        )
        self.ops = CudaOps(self.weights, self.kv_cache, self.arena.memory, self.buckets)

    def spans(self, *spans):
        """Each is (adapter index or None, first position, rows)."""
        return on_shuffled_pages(spans, self.adapters, self.kv_cache.page_size)

    @torch.inference_mode()
    def check(self, *spans, only=None):
        calls = [call for call in self.calls if only is None or call.op in only]
        assert calls
        selfcheck.check_kernels(calls, self.ops, self.kv_cache, self.spans(*spans))


@pytest.mark.parametrize("shape", SHAPES)
def test_decoding_rows_of_mixed_ranks_match(shape, tmp_path):
    bench = Bench(tmp_path, shape, torch.bfloat16 if GPU else torch.float32)
    bench.check((None, 63, 1), (0, 64, 1), (0, 0, 1), (1, 700, 1), (1, 130, 3))
    bench.check((None, 200, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_prompt_chunks_beside_decoding_rows_match(dtype, tmp_path):
    bench = Bench(tmp_path, "odd sizes and a window", dtype)
    bench.check((None, 5, 1), (0, 50, 200), (1, 90, 1), (1, 0, 70))


@pytest.mark.parametrize("shape", ["gemma2", "gemma4, heads of 512", "granite with sinks"])
def test_caps_sinks_and_wide_heads_match_in_a_prefill_without_splits(shape, tmp_path):
    bench = Bench(tmp_path, shape, torch.float16, attention_splits=1, attention_rows=64)
    bench.check((None, 5, 1), (0, 50, 45), only={"attend", "store_kv"})


def test_the_rows_that_pad_a_bucket_store_nothing(tmp_path):
    bench = Bench(tmp_path, "phi")
    attention, cache = bench.kv_cache.attentions[0], bench.kv_cache.layers[0]
    with torch.inference_mode():
        cache.zero_()
        batch = bench.ops.prepare(bench.spans((None, 9, 5)))
        ones = cache.new_ones(batch.rows, attention.spec.kv_heads, attention.spec.head_dim)
        bench.ops.store_kv(ones, ones, attention, batch)
    assert batch.rows == 8 and cache.sum() == 2 * ones[:5].numel()


def test_the_check_covers_one_layer_of_each_kind(tmp_path):
    specs = [call.attention.spec for call in Bench(tmp_path, "gemma4").calls if call.op == "attend"]
    assert [(spec.head_dim, spec.window) for spec in specs] == [(16, 20), (48, None)]


def test_programs_loop_when_tiles_outnumber_them(tmp_path):
    bench = Bench(tmp_path, "normed heads", spare_programs=0)
    bench.check((None, 3, 1), (0, 9, 2), (1, 4, 2))


def test_ranks_beyond_the_shared_scratch_get_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "ITEMS", 0)
    bench = Bench(tmp_path, "normed heads")
    with torch.inference_mode():
        assert bench.ops.prepare(bench.spans((1, 4, 1))) not in bench.buckets.all()
    bench.check((1, 4, 1))


@torch.inference_mode()
def test_an_adapter_still_applies_after_it_has_moved(tmp_path):
    bench = Bench(tmp_path, "normed heads")
    small, large = bench.adapters
    before = large.offset
    bench.arena.free(small)
    rest = len(bench.arena.memory) - large.offset - len(large.packed.data)
    bench.arena.put(replace(small.packed, data=small.packed.data.new_zeros(rest + 1)))
    assert large.offset < before
    assert torch.equal(
        bench.arena.memory[large.offset :][: len(large.packed.data)].cpu().view(torch.int32),
        large.packed.data.view(torch.int32),
    )
    bench.check((1, 4, 2))


@torch.inference_mode()
def test_the_start_up_check_names_a_kernel_that_disagrees(tmp_path):
    bench = Bench(tmp_path, "normed heads")
    bench.arena.memory[bench.adapters[0].offset :][:64].zero_()  # the kernels lose an adapter
    with pytest.raises(StartupError, match="qkv_rope_store kernel disagrees with PyTorch"):
        bench.check((None, 0, 20), (0, 5, 1))


def test_the_sampler_draws_the_same_tokens():
    selfcheck.check_sampler(CudaSampler(), 152_064 if GPU else 4100, DEVICE)


@pytest.mark.skipif(GPU, reason="the other tests compile them")
def test_the_kernels_compile_for_hopper():
    command = [sys.executable, "-m", "tests.engines.native.backends.compile_kernels", "90"]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    report = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert report.returncode == 0, report.stderr
    assert {line.split()[0] for line in report.stdout.splitlines()} == {
        *("add_norm", "rotate_and_store", "attend", "glu", "shrink", "expand", "store_kv"),
        *("adapted_glu", "merge_splits", "find_thresholds", "draw"),
    }
