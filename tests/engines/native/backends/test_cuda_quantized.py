"""The GEMMs of quantised weights against PyTorch's product with the dequantised matrix."""

import pytest
import torch

from engines.native.quantization import fp8
from tests.engines.native.backends.cuda_bench import GPU, Bench

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from lanes that are masked

DTYPES = [torch.bfloat16, torch.float16, torch.float32] if GPU else [torch.float16]
SIZES = {"hidden_size": 128, "intermediate_size": 1152, "head_dim": 32, "num_hidden_layers": 1}
LLAMA_BLOCK = "qwen2", SIZES
GEMMS = {"qkv_rope_store", "linear_add_rms_norm", "gate_up_silu", "linear"}
FP8_FORMATS = ["ct-fp8-channel", "fp8-block"]
FOUR_BIT_FORMATS = ["awq", "gptq-desc-act", "gptq-v2", "gptq-channel", "nf4-double"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["ct-fp8-weight-only", "modelopt-fp8-block", *FOUR_BIT_FORMATS])
def test_weights_alone_in_few_bits_match(format, dtype, tmp_path):
    bench = Bench(tmp_path, LLAMA_BLOCK, dtype, format=format, deterministic=False)
    bench.check((None, 63, 1), (1, 130, 3), only=GEMMS)
    if GPU:
        bench.check((None, 0, 60), (0, 5, 1), only=GEMMS)
        bench.check((None, 0, 120), only=GEMMS)


@pytest.mark.parametrize("format", ["gptq-desc-act", "nf4"])
def test_many_rows_multiply_an_expanded_4_bit_matrix(format, tmp_path):
    bench = Bench(tmp_path, LLAMA_BLOCK, DTYPES[0], format=format)
    bench.check((None, 0, 300), only={"gate_up_silu"})


@pytest.mark.parametrize("format", ["gptq", "nf4", "ct-w4a16"])
def test_4_bit_weights_of_odd_sizes_match(format, tmp_path):
    shape = "llama", {"hidden_size": 96, "intermediate_size": 168, "num_hidden_layers": 1}
    Bench(tmp_path, shape, DTYPES[0], format=format).check((0, 9, 3), only=GEMMS)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("family", ["qwen2", "phi"])
@pytest.mark.parametrize("format", FP8_FORMATS)
@pytest.mark.usefixtures("exact_fp8")
def test_fp8_activations_match(format, family, dtype, tmp_path, monkeypatch):
    if not GPU:  # The interpreter has FP8 arithmetic.
        monkeypatch.setattr(fp8, "has_fp8_arithmetic", lambda device: True)
    bench = Bench(tmp_path, (family, SIZES), dtype, format=format)
    assert bench.weights.linears[-1].weight.quantizes_inputs
    bench.check((None, 63, 1), (1, 130, 3), only=GEMMS)
    bench.check((None, 0, 2), only=GEMMS)
