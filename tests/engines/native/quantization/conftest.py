from functools import cache

import pytest

from tests.support.models import make_adapter, make_model
from tests.support.quantized import quantize_checkpoint

# The rows hold several groups of 128, and k and v are narrower than a block.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_key_value_heads": 1}


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return make_model(folder, "qwen2", initializer_range=0.05, **SIZES)


@pytest.fixture(scope="session")
def adapters(original, tmp_path_factory):
    """No adapter, a LoRA one and a DoRA one."""
    folder = tmp_path_factory.mktemp("adapters")
    lora = make_adapter(original, folder / "lora", strength=0.02)
    return [None, lora, make_adapter(original, folder / "dora", strength=0.02, use_dora=True)]


@pytest.fixture(scope="session")
def quantized(original, tmp_path_factory):
    """A function from a format's name to its checkpoint and the dequantised copy of that."""

    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        plain = folder / "plain"
        return quantize_checkpoint(
            original, folder / "model", name, dequantized_folder=plain
        ), plain

    return write
