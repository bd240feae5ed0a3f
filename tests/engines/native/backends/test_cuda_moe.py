"""The kernels of a mixture of experts against the reference op."""

import pytest
import torch

from engines.native.backends.cuda.moe import route
from tests.engines.native.backends.cuda_bench import DEVICE, GPU, Bench
from tests.engines.native.models.families import FAMILIES, HAS_EXPERTS

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # from lanes that are masked
    pytest.mark.skipif(not HAS_EXPERTS, reason="transformers has no interface for experts"),
]

DTYPE = torch.bfloat16 if GPU else torch.float16
ONE_LAYER = FAMILIES["qwen3_moe"][2] | {"num_hidden_layers": 1}
ROUTED = {"top_k_moe"}


@pytest.mark.parametrize("dtype", [DTYPE, torch.float32])
def test_rows_of_several_adapters_in_a_padded_bucket_match(dtype, tmp_path):
    bench = Bench(tmp_path, ("qwen3_moe", ONE_LAYER | {"hidden_size": 72}), dtype)
    bench.check((None, 63, 1), (0, 64, 1), (1, 130, 3), only=ROUTED)
    bench.check((None, 5, 1), only=ROUTED)


@torch.inference_mode()
def test_ties_go_to_the_first_expert_and_rows_that_are_not_finite_get_real_ones(tmp_path):
    bench = Bench(tmp_path, ("qwen3_moe", ONE_LAYER | {"norm_topk_prob": False}), DTYPE)
    (routed,) = (call.arguments[2] for call in bench.calls if call.op in ROUTED)
    logits = torch.tensor([[0, 1, 2, 1, 0, 1], [torch.nan] * 6], dtype=DTYPE, device=DEVICE)
    expert_ids, routing = route(logits, routed, bench.buckets.all()[-1])
    assert expert_ids[0].tolist() == [2, 1] and set(expert_ids[1].tolist()) <= set(range(6))
    torch.testing.assert_close(routing[0], logits[0].float().softmax(0)[[2, 1]])


def test_experts_with_several_tiles_of_pairs_match(tmp_path):
    shape = "qwen3_moe", ONE_LAYER | {"num_experts": 3, "hidden_act": "gelu_pytorch_tanh"}
    Bench(tmp_path, shape, DTYPE).check((None, 0, 20), (0, 50, 70), (1, 0, 30), only={"moe"})


@pytest.mark.parametrize("format", ["ct-fp8-channel", "fp8-block"])
def test_fp8_experts_match(format, tmp_path):
    shape = "qwen3_moe", ONE_LAYER | {"hidden_size": 256, "moe_intermediate_size": 128}
    Bench(tmp_path, shape, DTYPE, format=format).check((None, 3, 1), (0, 9, 2), only=ROUTED)
