"""The kernels of Gated DeltaNet against the reference op."""

import pytest
import torch
from msgspec.structs import replace
from transformers import CONFIG_MAPPING

from engines.native.backends import selfcheck
from engines.native.scheduling.state_slots import NO_SLOT, StateSlots
from tests.engines.native.backends.cuda_bench import GPU, Bench
from tests.engines.native.models.families import HYBRID, HYBRID_MOE

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # from lanes that are masked
    pytest.mark.skipif("qwen3_5_text" not in CONFIG_MAPPING, reason="transformers has no Qwen3.5"),
]

DTYPE = torch.bfloat16 if GPU else torch.float16
LONG = 300 if GPU else 40
BATCHES = [
    {
        (0, LONG): StateSlots(NO_SLOT, 0, 1, 32),
        (70, 1): StateSlots(2, 2),
        (15, 2): StateSlots(3, 4),
    },
    {(62, 5): StateSlots(0, 0, 1, 2), (70, 1): StateSlots(2, 3), (79, 1): StateSlots(2, 4)},
    {(0, 1): StateSlots(NO_SLOT, 1), (31, 1): StateSlots(2, 2), (32, 1): StateSlots(3, 3)},
]


@torch.inference_mode()
@pytest.mark.parametrize("dtype", [DTYPE, torch.float32])
def test_outputs_states_and_snapshots_match(dtype, tmp_path):
    bench = Bench(tmp_path, ("qwen3_5_text", HYBRID | {"linear_value_head_dim": 40}), dtype)
    calls = [call for call in bench.calls if call.op == "gated_delta"]
    assert len(calls) == 1
    for batch in BATCHES:
        plain = bench.spans(*((None, *rows) for rows in batch))
        spans = [replace(s, state=slots) for s, slots in zip(plain, batch.values(), strict=True)]
        selfcheck.check_kernels(calls, bench.ops, bench.kv_cache, spans)


def test_the_other_ops_of_the_block_match(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": HYBRID["layer_types"][:2], "head_dim": 48}
    bench = Bench(tmp_path, ("qwen3_5_moe_text", HYBRID_MOE | layers), DTYPE)
    only = {"linear", "gated_qkv_rope_store", "sigmoid_gate"}
    assert only < {call.op for call in bench.calls}
    bench.check((None, 63, 1), (0, 64, 1), (1, 130, 3), only=only)
    bench.check((None, 5, 2), only=only)
