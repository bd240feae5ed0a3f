"""An adapter's own tokenizer, against the one that transformers loads from its folder."""

import json
import shutil
from codecs import BOM_UTF8

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from tokenizers import AddedToken
from transformers import AutoTokenizer

from adapters.errors import AdapterError
from adapters.tokens import MAX_ADDED_TOKENS, AddedTokens
from adapters.tokens import AddedToken as Token
from app.generation.detokenizer import Detokenizer
from app.generation.grammar_tokens import for_tokenizer
from app.generation.own_tokenizer import own_tokenizer, read_added_tokens
from app.generation.tokenizer import Tokenizer
from engines.protocol import Grammar
from tests.adapters.folders import CONFIG, WEIGHTS
from tests.support.added_tokens import TOOL, WORD, padding, tool_and_word


def saved(model, folder, add, rows=1024):
    """A folder whose header shows a head of this many rows, or none at all."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    add(tokenizer)
    tokenizer.save_pretrained(folder)
    name = "lm_head.weight" if rows else "model.layers.0.mlp.up_proj.lora_A.weight"
    save_file({f"base_model.model.{name}": torch.zeros(rows or 1, 1)}, folder / WEIGHTS)
    (folder / CONFIG).write_text('{"peft_type": "LORA"}')
    return folder


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def every_kind(tokenizer):
    tool_and_word(tokenizer)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.add_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("ox", single_word=True), "中文", "e"])


@pytest.mark.parametrize("model", ["tiny_model", "piece_model"])
def test_it_splits_any_text_as_transformers_does(model, request, tmp_path):
    model = request.getfixturevalue(model)
    base, folder = Tokenizer(model, False), saved(model, tmp_path, every_kind)
    own = own_tokenizer(base, read_added_tokens(folder, base))
    theirs, plain = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(model)
    pieces = ["<tool>", "loraplex", "<end>", "<l>", "<r>", "ox", "中文", " ", "the", "f", "\n", "é"]

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(pieces), max_size=8).map("".join))
    def check(text):
        tokens = own.encode(text, add_special_tokens=True)
        assert tokens == theirs.encode(text)
        assert list(map(own.token_name, tokens)) == theirs.convert_ids_to_tokens(tokens)
        assert "".join(map(Detokenizer(own, frozenset()).push, tokens)) == theirs.decode(tokens)
        assert base.encode(text, add_special_tokens=True) == plain.encode(text)

    check()
    assert own.eos_token_ids == (*base.eos_token_ids, theirs.eos_token_id)
    assert own.special_ids - base.special_ids == set(theirs.encode("<tool><end>")[-2:])


def test_an_added_word_keeps_its_accents(tiny_model, tokenizer, tmp_path):
    folder = saved(tiny_model, tmp_path, lambda own: own.add_tokens(["café"]))
    assert own_tokenizer(tokenizer, read_added_tokens(folder, tokenizer)).token_text(TOOL) == "café"


def test_a_copy_or_a_padding_token_without_a_row_adds_nothing(tiny_model, tokenizer, tmp_path):
    copy = saved(tiny_model, tmp_path / "copy", lambda own: None)
    (copy / WEIGHTS).unlink()  # Nothing but the tokenizer's files is read.
    assert read_added_tokens(copy, tokenizer) is None
    for rows, tokens in (None, None), (TOOL, None), (TOOL + 1, ["[PAD]"]):
        added = read_added_tokens(saved(tiny_model, tmp_path / "pad", padding, rows), tokenizer)
        assert (added and [token.content for token in added.tokens]) == tokens


def test_padding_in_a_spare_row_counts_only_beside_other_tokens(tiny_model, tmp_path):
    base = Tokenizer(tiny_model, False, overrides={"vocab_size": 352})
    assert read_added_tokens(saved(tiny_model, tmp_path, padding, None), base) is None
    folder = saved(tiny_model, tmp_path, lambda own: (padding(own), tool_and_word(own)), None)
    added = read_added_tokens(folder, base)
    assert [token.content for token in added.tokens] == ["[PAD]", "<tool>", "loraplex"]


def test_adapters_with_the_same_tokens_share_one_tokenizer(tiny_model, tokenizer, tmp_path):
    first = saved(tiny_model, tmp_path / "first", tool_and_word)
    second = shutil.copytree(first, tmp_path / "second")
    for file in second.glob("tokenizer*.json"):
        file.write_bytes(BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert read_added_tokens(first, tokenizer) is read_added_tokens(second, tokenizer) is not None


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {TOOL: {"content": "<t>", "special": True}}
            }
        },
        {
            "added_tokens.json": {"<t>": TOOL},
            "tokenizer_config.json": {"additional_special_tokens": ["<t>"]},
        },
    ],
)
def test_tokens_are_found_where_transformers_4_writes_them(tiny_model, tokenizer, tmp_path, files):
    (saved(tiny_model, tmp_path, padding) / "tokenizer.json").unlink()
    for name, content in (
        files | {"generation_config.json": {"eos_token_id": [TOOL, 999]}}
    ).items():
        (tmp_path / name).write_text(json.dumps(content))
    own = own_tokenizer(tokenizer, read_added_tokens(tmp_path, tokenizer))
    assert own.encode("<t>", add_special_tokens=False) == [TOOL] and TOOL in own.special_ids
    assert own.eos_token_ids == (2, TOOL)


def test_a_reserved_token_can_be_renamed(tiny_model, tmp_path):
    model = saved(tiny_model, tmp_path / "model", tool_and_word)
    (model / "config.json").write_text('{"model_type": "llama", "vocab_size": 322}')
    base, folder = (
        Tokenizer(model, False),
        saved(model, tmp_path / "adapter", lambda own: None, None),
    )
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<tool>", "<call>"))
    own = own_tokenizer(base, read_added_tokens(folder, base))
    assert own.encode("<call>loraplex", add_special_tokens=False) == [TOOL, WORD]
    assert TOOL not in own.encode("<tool>", add_special_tokens=False)
    assert (own.token_text(TOOL), base.token_text(TOOL)) == ("<call>", "<tool>")


@pytest.mark.parametrize(
    ("token", "grammar", "needed"),
    [
        (Token("[PAD]", TOOL, special=True), Grammar("json_schema", "{}"), False),
        (Token("<t>", TOOL), Grammar("lark", 'start: <|im_end|> <[0-319]> "400"'), False),
        (Token("<t>", TOOL), Grammar("lark", "start: <t>"), True),
        (Token("<t>", TOOL), Grammar("lark", "start: <[0-1,3-320]>"), True),
        (Token("word", TOOL), Grammar("json_schema", "{}"), True),
    ],
)
def test_a_grammar_gets_the_tokens_only_if_it_could_allow_one(tokenizer, token, grammar, needed):
    own = own_tokenizer(tokenizer, AddedTokens((token,)))
    assert for_tokenizer(grammar, own).added_tokens == (own.own_tokens if needed else None)


def test_code_in_the_folder_never_runs(tiny_model, tokenizer, tmp_path):
    folder = saved(tiny_model, tmp_path, tool_and_word)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    edit(folder / "tokenizer_config.json", lambda config: config.update(remote))
    assert len(read_added_tokens(folder, tokenizer).tokens) == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ({"<far>": TOOL + 5}, "other ids for '<far>'"),
        ({"<renamed>": 2}, "other ids for '<renamed>'"),
        ({"<a>": TOOL, "<b>": TOOL}, "other ids"),
        ({"<a>": 9000}, r"no rows for \('<a>'\)"),
        ({"<a>": -5}, "needs an id"),
        ({"a" * 257: TOOL}, "1 to 256"),
        ({"\ud800": TOOL}, "valid text"),
        ({f"<{i}>": TOOL + i for i in range(MAX_ADDED_TOKENS + 1)}, "the limit is 4096"),
    ],
)
def test_tokens_that_cannot_be_served_are_refused(tiny_model, tokenizer, tmp_path, tokens, words):
    (saved(tiny_model, tmp_path, padding, 5000) / "tokenizer_config.json").unlink()
    (tmp_path / "added_tokens.json").write_text(json.dumps(tokens))
    with pytest.raises(AdapterError, match=words):
        read_added_tokens(tmp_path, tokenizer)
