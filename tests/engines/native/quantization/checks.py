"""What the tests of quantised checkpoints share."""

import json

import pytest
import torch

from engines.native.models.config import read_config
from engines.native.models.loader import load_model, open_tensors
from engines.native.models.quantized_linear import QuantizedLinear
from engines.protocol import EngineConfig
from tests.engines.native.driver import random_tokens, request
from tests.support.oracle import Oracle

PROMPT = random_tokens(20)
both_decoders = pytest.mark.parametrize("model_impl", ["fused", "transformers"])


def check_answers(engine, plain, adapters=(None,)):
    """One batch with every adapter answers as PEFT does on the dequantised model `plain`."""
    answers = engine.run(*(request(PROMPT, adapter, max_tokens=4) for adapter in adapters))
    for adapter, answer in zip(adapters, answers, strict=True):
        Oracle(plain, adapter).check_greedy(PROMPT, answer.tokens, answer.logprobs)


def mean_error(answer, plain, adapter=None):
    """Return how far an answer to `PROMPT` is from PEFT's log-probabilities on `plain`."""
    expected = Oracle(plain, adapter).logprobs(PROMPT, answer.tokens)
    return float((torch.tensor(answer.logprobs) - torch.tensor(expected)).abs().mean())


def read_weights(folder, dtype=torch.float32, device="cpu", **flags):
    """Return each quantised module's `Weight`, after checking the size that was foretold."""
    model = read_config(EngineConfig(model=str(folder), **flags))
    weights = {}
    for name, module in load_model(open_tensors(folder), model, dtype, print).named_modules():
        if isinstance(module, QuantizedLinear):
            foretold = module.quantized_bytes(dtype)
            weights[name] = module.take(torch.device(device), dtype)
            assert weights[name].nbytes == foretold
    assert weights
    return weights


def weights_of(engine):
    return engine.core._runner._decoder.weights


def held_bytes(engine):
    """Return the bytes of the embedding and of all the matrices."""
    weights = weights_of(engine)
    return weights.embedding.nbytes + sum(
        linear.weight.nbytes for linear in [weights.head, *weights.linears]
    )


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]
