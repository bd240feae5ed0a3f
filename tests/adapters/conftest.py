import pytest

from app.generation.tokenizer import Tokenizer
from tests.adapters.folders import train
from tests.support.oracle import Oracle
from tests.support.server import Server


@pytest.fixture(scope="package")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model, False)


@pytest.fixture(scope="package")
def versions(tiny_model, tmp_path_factory):
    """Three adapters of one rank and file size, but not one alpha: halves of two would load."""
    folder = tmp_path_factory.mktemp("versions")
    return [train(tiny_model, folder / f"v{i}", seed=i, lora_alpha=10 + 8 * i) for i in range(3)]


@pytest.fixture(scope="package")
def oracles(tiny_model, versions):
    return [Oracle(tiny_model, version) for version in versions]


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="package")
def live(tiny_model, root):
    """A server whose folder the tests change. Its device has room for one adapter."""
    flags = ["--adapters", root, "--admin-key", "admin", "--max-loras", 1]
    with Server(tiny_model, *flags, "--adapter-memory", "1MiB") as running:
        yield running
