"""`loraplex bench` sends the same load, over four adapters, to one engine and then the other."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.make_model import write_adapter
from tests.adapters.folders import shape_of
from tests.engines.trtllm.check.steps import serving
from tests.support.models import TOKENIZER_SIZE

MODEL = os.environ.get("BENCH_MODEL")
LOAD = f"--clients 16 --requests 32 --adapters 4 --vocab-size {TOKENIZER_SIZE}".split()


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """They are made from config.json alone, so a large model need not be loaded for it."""
    folder, shape = tmp_path_factory.mktemp("adapters"), shape_of(MODEL or model)
    sizes = SimpleNamespace(
        body="model", num_hidden_layers=shape.layers, projections=lambda layer: shape.projections
    )
    for index in range(4):
        write_adapter(folder / f"r16-{index}", 16, sizes)
    return folder


@pytest.mark.parametrize("engine", ["trtllm", "native"])
def test_bench(engine, model, adapters, tmp_path, record_property):
    flags, file = ("--adapters", adapters, "--max-model-len", 1024), tmp_path / "bench.json"
    sizes = () if MODEL else serving.SMALL
    with serving.serve(MODEL or model, *flags, engine=engine, sizes=sizes) as server:
        command = [sys.executable, "-m", "app", "bench", server.url, *LOAD, "--json", file]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:  # It does so if any request fails or is cut short.
        pytest.fail(done.stderr)
    [result] = json.loads(file.read_bytes())["results"]
    record_property(
        engine,
        f"{engine}, {Path(MODEL).name if MODEL else 'tiny model'}, 16 clients: "
        f"{result['tokens_per_second']:,.0f} tokens/s, "
        f"first token in {result['first_token_ms']['median']:,.0f} ms",
    )
    assert result["tokens_per_second"] > 0
