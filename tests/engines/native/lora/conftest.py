import pytest
import torch

from tests.engines.native.backends.decoders import load_decoder


@pytest.fixture(scope="module")
def weights_on(tiny_model):
    @torch.inference_mode()
    def load(device, dtype=torch.float32):
        return load_decoder(tiny_model, torch.device(device), dtype, 16)[0].weights

    return load
