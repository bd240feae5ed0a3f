"""On a GPU the weights stay quantised, and the answers are near those of the dequantised model."""

import pytest

from tests.engines.native.driver import Driver, request
from tests.engines.native.quantization.checks import PROMPT, held_bytes, mean_error, weights_of

CASES = [
    *(("fused", name) for name in ("ct-fp8-channel", "fp8-block", "modelopt-fp8-tensor")),
    *(("fused", name) for name in ("ct-fp8-weight-only", "awq", "gptq-desc-act")),
    *(("fused", name) for name in ("ct-w4a16-channel", "nf4-double")),
    *(("transformers", name) for name in ("ct-fp8-channel", "gptq")),
]
"""Formats that are read into the same kind of weight are covered by one of them."""
MEAN_ERROR = 0.02
MEAN_ERROR_WITH_FP8_ACTIVATIONS = 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(("model_impl", "name"), CASES)
def test_a_format_is_served_quantised(quantized, adapters, model_impl, name):
    model, plain = quantized(name)
    engine = Driver(model, device="cuda", dtype="bfloat16", model_impl=model_impl)
    linears = weights_of(engine).linears
    in_16_bits = sum(2 * linear.inputs * sum(linear.widths) for linear in linears)
    limit = 0.52 if "fp8" in name else 0.33
    assert sum(linear.weight.nbytes for linear in linears) < limit * in_16_bits
    assert held_bytes(engine) <= engine.info.weight_bytes < 1.03 * held_bytes(engine)
    assert not engine.info.weights_expanded

    rounds_inputs = "fp8" in name and "weight-only" not in name
    answers = engine.run(*(request(PROMPT, adapter, max_tokens=16) for adapter in adapters))
    for adapter, answer in zip(adapters, answers, strict=True):
        error = mean_error(answer, plain, adapter)
        print(f"{name}, {adapter and adapter.name}: {error:.4f}")
        assert error < (MEAN_ERROR_WITH_FP8_ACTIVATIONS if rounds_inputs else MEAN_ERROR)
