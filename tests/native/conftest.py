import pytest

from tests.native.driver import Driver


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def engine(tiny_model, device):
    return Driver(tiny_model, device=device, eos_token_ids=(2,))
