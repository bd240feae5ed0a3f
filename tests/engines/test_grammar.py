import json
import shutil

import pytest
from tokenizers import normalizers

from app.generation.tokenizer import Tokenizer
from engines.grammar import grammar_tokenizer
from engines.matcher import check_mask, compile_matcher
from engines.protocol import EngineConfig, Grammar, InvalidRequestError
from engines.trtllm.grammar import GrammarChecker
from tests.app.api.pieces import ROWS, make_piece_tokenizer
from tests.support.models import TOKENIZER_SIZE, make_tokenizer


def forced_text(folder, vocab):
    tokenizer = grammar_tokenizer(EngineConfig(model=str(folder), eos_token_ids=(2,)), vocab)
    return tokenizer.decode_bytes(tokenizer.tokenize_str('"a b"'))


@pytest.mark.parametrize("style", ["metaspace", "prepend"])
def test_forced_text_gets_no_leading_space(tmp_path, style):
    backend = make_piece_tokenizer().backend_tokenizer
    if style == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    backend.save(str(tmp_path / "tokenizer.json"))
    assert forced_text(tmp_path, ROWS) == b'"a b"'


@pytest.mark.parametrize("setting", ["left", "right", "truncation"])
def test_forced_text_is_neither_padded_nor_cut(tmp_path, setting):
    def first_mask():
        backend.save(str(tmp_path / "tokenizer.json"))
        config = EngineConfig(model=str(tmp_path), eos_token_ids=(2,))
        tokenizer = grammar_tokenizer(config, TOKENIZER_SIZE)
        matcher = compile_matcher(tokenizer, Grammar("json_schema", '{"const": "a b c d"}'))
        return check_mask(matcher), tokenizer.tokenize_str('"a b c d"')

    backend = make_tokenizer().backend_tokenizer
    usual = first_mask()
    if setting == "truncation":
        backend.enable_truncation(2)
    else:
        backend.enable_padding(direction=setting, pad_id=2, length=32)
    assert first_mask() == usual


def test_tensorrt_llms_workers_would_pad_so_a_padding_tokenizer_is_not_used_there(tmp_path):
    backend = make_tokenizer().backend_tokenizer
    backend.enable_padding(direction="left", pad_id=2, length=32)
    backend.save(str(tmp_path / "tokenizer.json"))
    config = EngineConfig(model=str(tmp_path), eos_token_ids=(2,))
    assert not GrammarChecker(config, TOKENIZER_SIZE).is_usable()


def test_a_tokenizer_may_have_more_tokens_than_the_model_has_rows(tiny_model):
    assert forced_text(tiny_model, TOKENIZER_SIZE - 1) == b'"a b"'


def test_a_sentencepiece_model_alone_is_enough(tiny_model, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(['the quick brown fox jumps over "a b" lazy dog'] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    shutil.copy(tiny_model / "config.json", tmp_path)
    config = {"tokenizer_class": "LlamaTokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert forced_text(tmp_path, TOKENIZER_SIZE) == b'"a b"'
    tokenizer = Tokenizer(tmp_path, False)
    assert tokenizer.decode(tokenizer.encode("the fox é", add_special_tokens=False)) == "the fox é"


def test_a_client_learns_no_path_from_a_failure(tmp_path):
    with pytest.raises(InvalidRequestError) as caught:
        forced_text(tmp_path, 8)
    assert "/" not in str(caught.value)
