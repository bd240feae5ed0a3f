import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from app.generation.tokenizer import Tokenizer
from tests.app.api.pieces import make_piece_model
from tests.app.support import ADMIN_KEY, API_KEY, SECOND_KEY
from tests.support.server import Server

QUIET_CHROMIUM = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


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


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "this test needs Chromium on PATH: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET_CHROMIUM)


@pytest.fixture
def open_page(browser):
    """Opens pages with Playwright's options. A script's error in any of them fails the test."""
    pages, errors = [], []

    def open_page(**options):
        pages.append(browser.new_page(**options))
        pages[-1].on("pageerror", lambda error: errors.append(error))
        return pages[-1]

    yield open_page
    for page in pages:
        page.close()
    assert errors == []


@pytest.fixture
def page(open_page):
    return open_page()
