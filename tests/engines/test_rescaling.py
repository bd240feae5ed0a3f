import json

import pytest

from engines.rescaling import rescaling_method

COMPRESSED = {"quantization_config": {"quant_method": "compressed-tensors"}}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}


def recipe(*modifiers):
    lines = [f"    {modifier}:\n      targets: [Linear]\n" for modifier in modifiers]
    return {"recipe.yaml": "default_stage:\n  default_modifiers:\n" + "".join(lines)}


def modelopt(**quantization):
    return {"hf_quant_config.json": json.dumps({"quantization": quantization})}


@pytest.mark.parametrize(
    ("config", "files", "method"),
    [
        ({}, {}, None),
        (AWQ, {}, "AWQ"),
        ({"text_config": AWQ}, {}, "AWQ"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, None),
        (COMPRESSED, {}, None),
        (COMPRESSED, recipe("AWQModifier"), "AWQ"),
        (COMPRESSED, recipe("SmoothQuantModifier", "GPTQModifier"), "SmoothQuant"),
        (COMPRESSED, recipe("# SmoothQuantModifier", "GPTQModifier"), None),
        ({}, modelopt(quant_algo="FP8"), None),
        ({}, modelopt(quant_algo="W4A8_QSERVE_PER_GROUP"), None),
        ({}, modelopt(quant_algo="W4A16_AWQ"), "AWQ"),
        ({}, modelopt(quantized_layers={"a": {"quant_algo": "W4A8_AWQ"}}), "AWQ"),
        ({"quantization_config": {"quant_algo": "W8A8_SQ_PER_CHANNEL"}}, {}, "SmoothQuant"),
        ({"pretrained_config": {"quantization": {"quant_algo": "W4A16_AWQ"}}}, {}, "AWQ"),
        ({"quantization_config": "awq", "text_config": 3}, {"hf_quant_config.json": "{"}, None),
        ([], modelopt(quantized_layers={"a": None}), None),
    ],
)
def test_the_method_is_found_wherever_a_checkpoint_records_it(tmp_path, config, files, method):
    for name, text in ({"config.json": json.dumps(config)} | files).items():
        (tmp_path / name).write_text(text)
    assert rescaling_method(tmp_path) == method


def test_overrides_count(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert rescaling_method(tmp_path, AWQ) == "AWQ"
