import pytest

from tests.engines.trtllm.check.steps.serving import make_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "float16")
