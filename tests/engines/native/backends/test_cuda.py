"""Each kernel against its PyTorch op: interpreted on the CPU, and for real where there is a GPU."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from engines.native.backends import selfcheck
from engines.native.backends.cuda import buckets
from engines.native.backends.cuda.sampler import CudaSampler
from engines.protocol import StartupError
from tests.engines.native.backends.cuda_bench import DEVICE, GPU, SHAPES, Bench
from tests.engines.native.models.families import HAS_EXPERTS
from tests.support.server import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from lanes that are masked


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
def test_caps_sinks_and_wide_heads_match_in_the_prefill_kernel(shape, tmp_path):
    bench = Bench(tmp_path, shape, torch.float16, prefill_rows=64)
    bench.check((None, 5, 1), (0, 250, 45), only={"attend", "store_kv"})


def test_one_long_sequence_among_short_ones_has_its_keys_split(tmp_path):
    bench = Bench(tmp_path, "plain", prefill_rows=64)
    spans = (None, 5, 1), (None, 1000, 2), (None, 20, 1), (None, 500, 40)
    with torch.inference_mode():
        batch = bench.ops.prepare(bench.spans(*spans))
    assert [int(batch.count_of(table)[0]) for table in ("decodes", "merges")] == [2 + 4, 2]
    bench.check(*spans, only={"attend"})


@pytest.mark.parametrize("shape", ["normed heads", "gemma2", "granite with sinks"])
@pytest.mark.usefixtures("exact_fp8")
def test_an_fp8_cache_matches_with_a_checkpoints_scales(shape, tmp_path):
    dtype = torch.bfloat16 if GPU else torch.float16
    bench = Bench(tmp_path, shape, dtype, fp8_scales={0: (0.02, 0.3)}, prefill_rows=64)
    only = {"attend", "store_kv", "qkv_rope_store"}
    spans = (None, 700, 1), (0, 250, 20), (1, 3, 1), (None, 70, 200)
    with torch.inference_mode():
        batch = bench.ops.prepare(bench.spans(*spans))
    assert batch.count_of("widened_pages")[0] == 5 and batch.count_of("attention")[0] > 0
    bench.check(*spans, only=only)


@pytest.mark.gpu
@torch.inference_mode()
def test_attention_to_one_key_returns_every_fp8_value_exactly(tmp_path):
    sizes = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    bench = Bench(tmp_path, ("qwen3", sizes), torch.bfloat16, fp8_scales={})
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(2, 1, 128)
    codes[:, :, -1] = 0  # These two are NaN, which is never stored.
    cache = bench.kv_cache.layers[0]
    cache.view(torch.uint8).copy_(codes)
    queries = torch.zeros(1, 256, dtype=torch.bfloat16, device=DEVICE)
    batch = bench.ops.prepare(bench.spans((None, 0, 1)))
    found = bench.ops.attend(queries, bench.kv_cache.attentions[0], batch)
    assert found.equal(codes.view(cache.dtype).to(found.dtype).view(1, 256))


@torch.inference_mode()
@pytest.mark.parametrize("rows", [1, 20, 130])
def test_the_head_matches(rows, tmp_path):
    bench = Bench(tmp_path, "phi", torch.float16)
    selfcheck.check_head(bench.linear_ops, bench.weights, [rows])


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
    env = os.environ | {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1"}
    report = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert report.returncode == 0, report.stderr
    newer = "choose_experts group_by_expert adapters_of_rows grouped_gemm shrink_pairs"
    newer += " weighted_sum convolve keep_last_tokens solve recur gated_norm sigmoid_gate"
    assert {line.split()[0] for line in report.stdout.splitlines()} == {
        *(newer.split() if HAS_EXPERTS else ()),
        *("add_norm", "rotate_and_store", "glu", "shrink", "expand", "store_kv", "gemm"),
        *("attend_prefill", "attend_decode", "gemm_4bit", "dequantize_4bit", "quantize_rows"),
        *("adapted_glu", "merge_splits", "find_thresholds", "draw"),
        *("finish_product", "widen_pages"),
    }
