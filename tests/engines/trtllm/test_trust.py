"""Without being asked, the engine runs no code of a model and reports to nobody."""

import json
import shutil

import pytest

from engines.protocol import StartupError
from tests.engines.contract.harness import running


@pytest.fixture
def with_own_code(tiny_model, tmp_path, monkeypatch):
    """Returns a model whose config is a class of its own, and the file that this class creates."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    model, mark = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    pass\n"
    )
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config"}
    (model / "config.json").write_text(json.dumps(config))
    return model, mark


async def test_a_models_code_runs_only_when_trusted(with_own_code):
    model, mark = with_own_code
    with pytest.raises(StartupError, match=r"1\.2\.1 would run .*--trust-remote-code"):
        async with running("1.2.1", model):
            pass
    async with running("1.3.0", model):
        assert not mark.exists()
    async with running("1.2.1", model, trust_remote_code=True):
        assert mark.exists()


@pytest.mark.parametrize(("setting", "reports"), [(None, False), ("0", True)])
async def test_usage_reports_are_off_unless_asked_for(tiny_model, monkeypatch, setting, reports):
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS", raising=False)
    if setting:
        monkeypatch.setenv("TRTLLM_NO_USAGE_STATS", setting)
    async with running("1.3.0", tiny_model) as engine:
        assert engine.llm.reports_usage is reports
