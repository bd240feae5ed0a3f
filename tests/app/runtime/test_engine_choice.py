import json

import pytest

from app.runtime.engine_choice import make_engine
from engines.protocol import EngineConfig


@pytest.mark.parametrize("engine", ["native", "trtllm"])
@pytest.mark.parametrize(("method", "warns"), [("awq", True), ("gptq", False)])
async def test_either_engine_warns_of_a_rescaled_checkpoint(
    tmp_path, caplog, engine, method, warns
):
    config = {"quantization_config": {"quant_method": method}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    await make_engine(engine, EngineConfig(model=str(tmp_path)), lambda event: None).close()
    assert ("with AWQ" in caplog.text and "--model ORIGINAL" in caplog.text) == warns
