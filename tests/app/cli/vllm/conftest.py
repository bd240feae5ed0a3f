import os

import pytest


@pytest.fixture(autouse=True)
def no_ambient_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("VLLM_", "LORAPLEX_")):
            monkeypatch.delenv(name)
