"""What a release offered keeps working. To make a test here pass, change the code, not the test."""

import json

import pytest

from adapters.formats import read_adapter
from adapters.shape import ModelShape
from tests.released.surface import IN_SOURCE, OVER_HTTP, RECORD
from tests.support.server import ROOT

RELEASED = json.loads(RECORD.read_text())
NEW_DEFAULTS = {"LORAPLEX_DETERMINISTIC=False": "LORAPLEX_DETERMINISTIC=None"}
"""Seeds now repeat wherever they can. Whatever started or was answered before still is."""


@pytest.mark.parametrize("part", IN_SOURCE)
def test_the_commands_and_python_names_are_all_there(part):
    released = {NEW_DEFAULTS.get(entry, entry) for entry in RELEASED[part.__name__]}
    assert released - set(part()) == set()


@pytest.mark.parametrize("part", OVER_HTTP)
def test_the_routes_fields_and_metrics_are_all_there(server, part):
    assert set(RELEASED[part.__name__]) - set(part(server)) == set()


def test_a_seed_gives_the_same_seeds_and_the_same_answer(server):
    body = {"model": "red", "prompt": "the quick brown fox", "n": 3, "seed": 7, "max_tokens": 8}
    body |= {"top_p": 0.9, "return_token_ids": True}
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    assert [choice["seed"] for choice in choices] == [7, 7235829850334302, 2199515083525079]
    assert [choice["token_ids"] for choice in choices] == [
        [167, 177, 277, 57, 117, 238, 191, 36],
        [304, 6, 299, 32, 89, 83, 207, 129],
        [41, 284, 52, 92, 272, 148, 245, 70],
    ]


def test_a_program_reads_an_adapter_for_a_model_shape():
    shape = ModelShape("llama", 30, 576, 1536, 9, 3, 64, 49152, True, frozenset(), False)
    adapter = read_adapter(ROOT / "examples" / "adapters" / "pirate", shape)
    assert adapter.info.digest == "cfa52c8c74279860"
    assert "model.layers.29.self_attn.q_proj" in adapter.low_rank
