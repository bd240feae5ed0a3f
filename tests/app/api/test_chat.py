import json

import jsonschema
import pytest

from adapters.errors import AdapterError
from adapters.identity import AdapterRef
from app.api.schemas.chat import ChatBody
from app.errors import ApiError
from app.generation.chat.templates import choose_template
from tests.app.api.client import (
    CHAT,
    COMPLETIONS,
    HELLO,
    chat,
    chat_stream,
    choice,
    json_format,
    parts,
    post,
    refusal,
)
from tests.app.api.pieces import ASK

SEEDED = {"seed": 11, "ignore_eos": True, "max_completion_tokens": 12, "return_token_ids": True}


def prompt_of(server, messages=HELLO, **body):
    tokens = chat(server, messages, **SEEDED | body)["prompt_token_ids"]
    return post(server, "/detokenize", tokens=tokens)["prompt"]


def test_chat_is_a_completion_of_the_templated_prompt(server, tiny_hf):
    answer = chat(server, model="red", **SEEDED)
    text = tiny_hf.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    same = choice(server, text, model="red", seed=11, ignore_eos=True, max_tokens=12)
    (got,) = answer["choices"]
    assert answer["prompt_token_ids"] == same["prompt_token_ids"]
    assert (got["message"]["content"], got["seed"]) == (same["text"], 11)
    assert answer["usage"]["completion_tokens"] == 12 and answer["batching"]["adapter_digest"]


def test_a_streamed_chat_adds_up_to_the_plain_one(server):
    body = SEEDED | {"n": 2, "logprobs": True, "top_logprobs": 3}
    plain = chat(server, **body)
    chunks = chat_stream(server, stream_options={"include_usage": True}, **body)
    assert chunks[-1]["usage"]["total_tokens"] == plain["usage"]["total_tokens"]
    for index, whole in enumerate(plain["choices"]):
        first, *rest = parts(chunks, index)
        assert first["delta"] == {"role": "assistant", "content": ""}
        assert "".join(p["delta"].get("content", "") for p in rest) == whole["message"]["content"]
        assert [p["finish_reason"] for p in rest if p["finish_reason"]] == ["length"]
        entries = [entry for p in rest for entry in p["logprobs"]["content"]]
        assert [e["bytes"] for e in entries] == [e["bytes"] for e in whole["logprobs"]["content"]]
        assert {len(entry["top_logprobs"]) for entry in entries} == {3}


def test_the_bytes_of_logprobs_spell_the_reply(piece_server):
    forced = json_format({"const": "a 🦜"})
    (got,) = chat(piece_server, logprobs=True, response_format=forced)["choices"]
    raw = b"".join(bytes(entry["bytes"]) for entry in got["logprobs"]["content"])
    assert raw.decode() == got["message"]["content"] + "</s>" == '"a 🦜"</s>'


def test_content_parts_are_joined_and_developer_is_system(server):
    pieces = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "rules"}, {"role": "user", "content": pieces}]
    assert prompt_of(server, messages) == (
        "<|im_start|>system\nrules<|im_end|>\n<|im_start|>user\none\ntwo<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_a_final_message_can_be_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert prompt_of(server, messages, continue_final_message=True).endswith("assistant\nWell,")


def test_without_a_limit_a_reply_may_fill_the_context(server):
    answer = chat(server, [{"role": "user", "content": "7" * 990}], ignore_eos=True)
    assert answer["usage"]["total_tokens"] == 1024


def test_every_optional_field_may_be_null(server):
    nulls = dict.fromkeys([*ChatBody.model_fields, *ChatBody.refused, *ChatBody.inert])
    given = {
        "messages": [HELLO[0] | {"name": None, "tool_calls": None}],
        "seed": 3,
        "max_tokens": 8,
    }
    assert post(server, CHAT, **nulls | given)["choices"] == post(server, CHAT, **given)["choices"]


@pytest.mark.parametrize("add_special_tokens", [None, True])
def test_a_template_that_writes_bos_gets_one_bos(piece_server, add_special_tokens):
    text = prompt_of(piece_server, add_special_tokens=add_special_tokens)
    assert text == "<s>[user]hello[assistant]"


def test_a_reply_is_a_text_of_its_own_without_sentencepieces_first_space(piece_server, piece_hf):
    the = piece_hf.convert_tokens_to_ids("▁the")
    (got,) = chat(piece_server, logit_bias={the: 100}, max_tokens=2)["choices"]
    assert got["message"]["content"] == "the the"


def test_chat_template_kwargs_reach_the_template_as_text(piece_server):
    text = prompt_of(piece_server, chat_template_kwargs={"mood": "{{ 6 * 7 }}"})
    assert text.startswith("<s>{{ 6 * 7 }}[user]")


@pytest.mark.parametrize("adapter", ["hermes", "llama"])
def test_an_adapters_own_template_wins(piece_server, adapter):
    assert prompt_of(piece_server, ASK, model=adapter) == "[user]rain?[assistant]"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_reads_the_same_in_any_editors_encoding(byte_tokenizer, tmp_path, encoding):
    (tmp_path / "chat_template.jinja").write_text("é\r\n{{ eos_token }}", encoding, newline="")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "E"}}', encoding)
    template = choose_template(byte_tokenizer, AdapterRef("a", str(tmp_path), "1"), tools=False)
    assert byte_tokenizer.render_chat(template.text, HELLO, **template.special_tokens) == "é\nE"


def test_an_unreadable_template_is_refused_not_skipped(byte_tokenizer, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": ')
    with pytest.raises(AdapterError, match=r"tokenizer_config\.json"):
        choose_template(byte_tokenizer, AdapterRef("a", str(tmp_path), "1"), tools=False)


def test_a_model_without_a_template_says_what_to_do(byte_tokenizer, monkeypatch):
    monkeypatch.setattr(byte_tokenizer, "chat_templates", None)
    with pytest.raises(ApiError, match=r"chat_template\.jinja"):
        choose_template(byte_tokenizer, None, tools=False)


@pytest.mark.parametrize("size", [2**19, 2**25])
def test_a_huge_template_is_refused(byte_tokenizer, tmp_path, size):
    (tmp_path / "chat_template.jinja").write_text("a" * size)
    with pytest.raises(AdapterError, match="over the limit"):
        choose_template(byte_tokenizer, AdapterRef("a", str(tmp_path), "1"), tools=False)


SCHEMA = {
    "type": "object",
    "properties": {"size": {"$ref": "#/$defs/size"}, "name": {"type": "string", "maxLength": 4}},
    "required": ["size", "name"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 1, "maximum": 99}},
}


def test_every_choice_obeys_a_json_schema_on_both_routes(server):
    body = {"model": "red", "n": 4, "seed": 1, "max_tokens": 120}
    body["response_format"] = json_format(SCHEMA)
    texts = [each["message"]["content"] for each in chat(server, **body)["choices"]]
    texts += [each["text"] for each in post(server, COMPLETIONS, prompt="a", **body)["choices"]]
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) > 4


def test_json_object_gives_an_object(server, tiny_hf):
    closing = {tiny_hf.encode(mark)[0]: 4 for mark in '"}'}
    answer = chat(server, n=4, seed=1, response_format={"type": "json_object"}, logit_bias=closing)
    assert all(isinstance(json.loads(c["message"]["content"]), dict) for c in answer["choices"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "schema",
    [{"type": "thing"}, {"$ref": "#/$defs/none"}, {"type": "array", "uniqueItems": True}],
)
def test_a_schema_that_cannot_be_enforced_is_a_400(server, schema, stream):
    body = {"messages": HELLO, "response_format": json_format(schema), "stream": stream}
    assert "schema" in refusal(server.http.post(CHAT, json=body))["message"].lower()


def test_echo_puts_the_last_assistant_message_before_the_reply(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    body = {"continue_final_message": True, "seed": 1, "max_tokens": 4}
    expected = "Well," + chat(server, messages, **body)["choices"][0]["message"]["content"]
    assert chat(server, messages, echo=True, **body)["choices"][0]["message"]["content"] == expected
    pieces = parts(chat_stream(server, messages, echo=True, **body))
    assert "".join(piece["delta"].get("content") or "" for piece in pieces) == expected


def test_the_prompt_can_be_cut_scored_and_returned(server):
    body = {"max_tokens": 1, "return_token_ids": True, "return_prompt_text": True}
    whole = chat(server, **body)
    assert "hello" in whole["prompt_text"]
    cut = chat(server, truncate_prompt_tokens=4, prompt_logprobs=1, n=2, **body)
    assert cut["prompt_token_ids"] == whole["prompt_token_ids"][-4:]
    scored = choice(server, cut["prompt_token_ids"], max_tokens=1, prompt_logprobs=1)
    assert cut["prompt_logprobs"] == scored["prompt_logprobs"] and len(cut["prompt_logprobs"]) == 4
    first, *later = chat_stream(server, prompt_logprobs=0, **body)
    assert first["prompt_text"] == whole["prompt_text"] and "prompt_logprobs" in first
    assert not any("prompt_logprobs" in chunk for chunk in later)
