"""Resized tables whose files do not say what each new row is."""

import json

import pytest
import torch

from adapters.errors import AdapterError
from adapters.formats import read_adapter
from adapters.tokens import MAX_ADDED_TOKENS
from engines.native.models.config import read_spec
from tests.adapters.folders import edit_tensors, shape_of
from tests.engines.native.models.families import make_family
from tests.support.added_tokens import TABLES, TOOL, WORD, TokenAdapter, padding


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"trainable_token_indices": [TOOL, WORD], "save": False},
            "no row of lm_head for token 320",
        ),
        (
            {"trainable_token_indices": [WORD], "save": False},
            "no row of model.embed_tokens for token 320",
        ),
        ({"modules_to_save": ["lm_head"], "save": False}, "save_embedding_layers=True"),
        ({"trainable_token_indices": [WORD + 1], "rows": 384}, "which text token 322 stands for"),
        ({"rows": TOOL + MAX_ADDED_TOKENS + 1}, "the limit is 4096 added tokens"),
    ],
)
def test_a_new_row_that_the_files_do_not_give_is_refused(tiny_model, tmp_path, options, words):
    TokenAdapter(tiny_model, tmp_path, **options)
    with pytest.raises(AdapterError, match=words):
        read_adapter(tmp_path, shape_of(tiny_model))


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        (
            "phi",
            {"trainable_token_indices": {table: [TOOL, WORD] for table in TABLES}, "save": False},
            "no entry of lm_head.bias",
        ),
        ("gemma4 with vision", {"save": True}, "need rows in .*embed_tokens_per_layer"),
    ],
)
def test_other_values_for_each_token_are_needed_too(tmp_path, family, options, words):
    model = make_family(family, tmp_path / "model")
    folder = TokenAdapter(model, tmp_path / "adapter", **options).folder
    with pytest.raises(AdapterError, match=words):
        read_adapter(folder, read_spec(str(model)))


def test_one_new_row_needs_no_tokenizer(tiny_model, tmp_path):
    TokenAdapter(tiny_model, tmp_path, padding)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    assert read_adapter(tmp_path, shape_of(tiny_model)).vocab_size == TOOL + 1


def test_a_tokenizer_with_a_larger_vocabulary_of_its_own_is_refused(tiny_model, tmp_path):
    TokenAdapter(tiny_model, tmp_path, lambda tokenizer: None, rows=TOOL + 1)
    description = json.loads((tmp_path / "tokenizer.json").read_text())
    description["model"]["vocab"]["piece"] = TOOL
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(AdapterError, match="a larger vocabulary of its own"):
        read_adapter(tmp_path, shape_of(tiny_model))


def test_tables_of_two_sizes_are_refused(tiny_model, tmp_path):
    TokenAdapter(tiny_model, tmp_path)
    head = {"base_model.model.lm_head.weight": torch.ones(TOOL, 64)}
    edit_tensors(tmp_path, lambda found: found | head)
    with pytest.raises(AdapterError, match=r"is for 32\d tokens, but .* is for 32\d"):
        read_adapter(tmp_path, shape_of(tiny_model))
