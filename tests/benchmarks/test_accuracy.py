"""benchmarks/accuracy.py, on the real model."""

import json

import pytest
from huggingface_hub import snapshot_download

from benchmarks import accuracy
from tests.support.models import REAL_MODEL
from tests.support.server import ROOT


def test_the_engines_own_error_is_told_apart_from_the_formats(tmp_path):
    model = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    flags = ["--device", "cpu", "--dtype", "float32", "--formats", "fp8-block"]
    assert accuracy.main(["--model", model, "--out", str(tmp_path), *flags]) == 0
    [row] = json.loads((tmp_path / "accuracy.json").read_text())
    for adapter in ("intent", "pirate"):
        assert row["error_to_dequantized"][adapter] < 1e-3 < row["error_to_original"][adapter] < 1
    assert row["answers"]["pirate"][0].startswith("Arr, the capital of France be Paris")
    assert "| FP8 by block |" in (tmp_path / "accuracy.md").read_text()


def test_the_requests_were_not_trained_on():
    files = (ROOT / "examples" / "data").iterdir()
    trained = {json.loads(line)["request"] for f in files for line in f.read_bytes().splitlines()}
    assert trained
    assert trained.isdisjoint([*accuracy.LABELS, *accuracy.QUESTIONS])


def test_a_folder_without_a_model_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        accuracy.main(["--model", str(tmp_path)])
    assert "has no config.json" in capsys.readouterr().err
