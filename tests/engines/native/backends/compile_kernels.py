"""Compile every kernel for a GPU that is not here, at real models' sizes, and print their cost.

    TRITON_INTERPRET=0 python -m tests.engines.native.backends.compile_kernels [ARCHITECTURE]

The interpreter accepts much that the compiler does not.
"""

import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engines.native.backends.cuda.buckets import Buckets
from engines.native.backends.cuda.card import Card
from engines.native.backends.cuda.ops import CudaOps
from engines.native.backends.cuda.sampler import CudaSampler
from engines.native.backends.cuda.tuning import tune
from engines.native.backends.op_calls import list_op_calls
from engines.native.quantization import fp8
from engines.native.sampling.sampler import SamplingBatch
from tests.engines.native.backends.decoders import load_decoder
from tests.engines.native.models.families import FAMILIES, HAS_EXPERTS
from tests.support.models import make_model
from tests.support.quantized import quantize_checkpoint

HEADS = {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128}
QWEN = HEADS | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1}


@dataclass
class Case:
    model_type: str
    config: dict
    sizes: list[int]
    ops: set[str] | None = None
    format: str | None = None
    fp8_scales: dict | None = None


CASES = [
    Case("qwen3", QWEN, [1, 64, 512]),
    Case("qwen2", QWEN, [1, 512], format="ct-fp8-channel", fp8_scales={}),
    Case("qwen2", QWEN, [64], {"linear_add_rms_norm"}, "fp8-block"),
    Case("qwen2", QWEN, [1], {"gate_up_silu"}, "ct-fp8-weight-only"),
    Case("qwen2", QWEN, [1, 512], {"gate_up_silu"}, "awq"),
    Case("qwen2", QWEN, [64], {"gate_up_silu"}, "nf4"),
    Case("phi", {}, [1], {"linear"}, "ct-fp8-channel"),
    Case("gemma3_text", {"head_dim": 256}, [512]),
    Case("gemma2", {"head_dim": 256}, [512], {"attend"}),
    Case(*FAMILIES["gemma4, heads of 512"][1:], [1, 512], {"attend", "store_kv"}),
    Case(*FAMILIES["granite with sinks"][1:], [1], {"attend"}),
    Case("gpt2", {}, [1], {"norm"}),
]
if HAS_EXPERTS:
    MOE = QWEN | {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    CASES += [
        Case("qwen3_moe", MOE, [1, 512], {"top_k_moe"}),
        Case("qwen3_moe", MOE, [1], {"top_k_moe"}, "fp8-block"),
        Case(
            "qwen3_5_text",
            {"layer_types": ["linear_attention", "full_attention"], "head_dim": 256},
            [512],
            {"linear", "gated_delta", "gated_qkv_rope_store", "sigmoid_gate"},
        ),
    ]
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227}


def compile_all(architecture):
    """The compiled kernels."""
    target, kernels, launch = GPUTarget("cuda", architecture, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    card = Card(architecture >= 90, 132, SHARED_KIB[architecture] * 1024)
    has_fp8 = architecture >= 89
    fp8.has_fp8_arithmetic = lambda device: has_fp8

    def tuning(rows):
        return tune(rows, card, deterministic=True)

    for case in CASES:
        fp8_scales = case.fp8_scales if has_fp8 else None
        with tempfile.TemporaryDirectory() as folder:
            model = make_model(Path(folder), case.model_type, **case.config)
            if case.format:
                model = quantize_checkpoint(model, model / case.format, case.format)
            device = torch.device("cpu")
            decoder, kv_cache = load_decoder(
                model, device, torch.bfloat16, 64, fp8_scales=fp8_scales
            )
        buckets = Buckets(decoder.weights, kv_cache, case.sizes, 8, tuning)
        ops = CudaOps(decoder.weights, kv_cache, torch.empty(64, dtype=torch.bfloat16), buckets)
        for call in list_op_calls(decoder):
            if case.ops is None or call.op in case.ops:
                for batch in buckets.all():
                    getattr(ops, call.op)(*call.with_zeros(batch.rows), batch)
    sampling = SamplingBatch(torch.zeros(1, dtype=torch.int64), torch.zeros(1, 4), filtered=True)
    CudaSampler()(torch.zeros(1, 152_064), sampling)
    return kernels.values()


if __name__ == "__main__":
    architecture = int(sys.argv[1]) if sys.argv[1:] else 90
    for kernel in compile_all(architecture):
        narrow = len(re.findall(r"ld\.global\.b16", kernel.asm["ptx"]))
        print(f"{kernel.name:18} shared={kernel.metadata.shared} narrow_loads={narrow}")
        assert kernel.metadata.shared <= SHARED_KIB[architecture] * 1024
