import httpx
import pytest

from app.server import Server
from app.settings import Settings
from engines.native.client import NativeEngine
from tests.app.support import ADMIN_KEY, API_KEY


@pytest.fixture(scope="package")
def output_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer-output")


@pytest.fixture(scope="package")
async def running(tiny_model, output_dir):
    """A trainer's server. It runs in this process, so that a test can look inside."""
    settings = Settings(
        model=str(tiny_model),
        served_model_name="base",
        device="cpu",
        dtype="float32",
        adapters=[output_dir],
        logprobs_mode="processed_logprobs",
        api_key=API_KEY,
        admin_key=ADMIN_KEY,
        max_queue=12,
        max_queue_per_adapter=12,
    )
    app = Server(settings, NativeEngine)
    try:
        yield app, await app.start()
    finally:
        await app.close()


@pytest.fixture
def service(running):
    return running[1]


@pytest.fixture
async def http(running, service):
    transport, headers = httpx.ASGITransport(running[0]), {"Authorization": f"Bearer {ADMIN_KEY}"}
    async with httpx.AsyncClient(transport=transport, base_url="http://test", headers=headers) as c:
        yield c
    service.lifecycle.enter("ready")
