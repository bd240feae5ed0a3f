from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from app.generation.tokenizer import Tokenizer
from tests.app.api.pieces import make_piece_model
from tests.app.support import ADMIN_KEY, API_KEY, SECOND_KEY
from tests.support.server import Server


@pytest.fixture(scope="package")
def guarded(tiny_model, tiny_adapters):
    """Both keys, JSON logs, a short queue, and room for one adapter."""
    flags = ["--adapters", tiny_adapters, "--max-loras", 1, "--log-format", "json"]
    flags += ["--max-queue", 6, "--max-queue-per-adapter", 2, "--api-key", SECOND_KEY]
    env = {"LORAPLEX_ADMIN_KEY": ADMIN_KEY}
    with Server(tiny_model, *flags, api_key=API_KEY, env=env) as running:
        yield running


@pytest.fixture
def pool():
    threads = ThreadPoolExecutor(16)
    yield threads
    threads.shutdown(wait=False)


@pytest.fixture(scope="session")
def tiny_hf(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="session")
def piece_model(tmp_path_factory):
    return make_piece_model(tmp_path_factory.mktemp("piece-model"))


@pytest.fixture(scope="session")
def piece_hf(piece_model):
    return AutoTokenizer.from_pretrained(piece_model)


@pytest.fixture(scope="session")
def piece_tokenizer(piece_model):
    return Tokenizer(piece_model, trust_remote_code=False)


@pytest.fixture(scope="session")
def byte_tokenizer(tiny_model):
    return Tokenizer(tiny_model, trust_remote_code=False)
