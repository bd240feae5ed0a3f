import httpx
import pytest

from tests.app.api.pieces import REPLIES, train_caller
from tests.support.server import Server


@pytest.fixture(scope="package")
def piece_server(piece_model, tmp_path_factory):
    """Serves the SentencePiece-style model as `base`, with the adapters `hermes` and `llama`."""
    folder = tmp_path_factory.mktemp("callers")
    for name in REPLIES:
        train_caller(piece_model, folder / name, name)
    with Server(piece_model, "--adapters", folder) as running:
        yield running


@pytest.fixture
def service(running):
    """A module that uses this or `http` defines `running`: its in-process server and service."""
    return running[1]


@pytest.fixture
async def http(running):
    transport = httpx.ASGITransport(running[0])
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        yield client
