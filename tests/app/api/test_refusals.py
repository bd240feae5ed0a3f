import json

import pytest

from app.api import limits
from tests.app.api.client import CHAT, COMPLETIONS, HELLO, complete, json_format, refusal
from tests.app.api.pieces import ROWS, WEATHER

SHARED = [
    ({"seed": 2**63}, "seed"),
    ({"seed": -(2**63) - 1}, "seed"),
    ({"seed": 1.5}, "seed"),
    ({"n": 0}, "n"),
    ({"n": True}, "n"),
    ({"n": limits.CHOICES_PER_PROMPT + 1}, "n"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": 1.1}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 4, "min_tokens": 5}, "min_tokens"),
    ({"logit_bias": {"320": 1}}, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"the": 1}}, "logit_bias"),
    ({"logit_bias": {"5": 101}}, "logit_bias"),
    ({"stop_token_ids": [2**64]}, "stop_token_ids"),
    ({"stop": [1]}, "stop"),
    ({"stop": ["x"] * (limits.STOP_STRINGS + 1)}, "stop"),
    ({"stop": "x" * (limits.WORD_CHARS + 1)}, "stop"),
    ({"bad_words": ["x"] * (limits.BAD_WORDS + 1)}, "bad_words"),
    ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    (
        {"response_format": json_format({"const": "x" * limits.SCHEMA_BYTES})},
        "response_format.json_schema.schema",
    ),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"structured_outputs": {}}, "structured_outputs"),
    ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
    ({"structured_outputs": {"regex": ""}}, "structured_outputs.regex"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
    ({"structured_outputs": {"json": "[]"}}, "structured_outputs.json"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
    ({"structured_outputs": {"json_object": True}, "guided_regex": "a"}, "guided_regex"),
    ({"response_format": {"type": "json_object"}, "guided_choice": ["a"]}, "guided_choice"),
    ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
    ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
    ({"guided_regex": "a" * limits.SCHEMA_BYTES}, "guided_regex"),
    ({"guided_regex": "a\\"}, "guided_regex"),
    ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
    ({"allowed_token_ids": []}, "allowed_token_ids"),
    ({"allowed_token_ids": [5, 320]}, "allowed_token_ids"),
    ({"logprob_token_ids": [5]}, "logprob_token_ids"),
    ({"logprob_token_ids": [5] * (limits.LOGPROB_TOKEN_IDS + 1)}, "logprob_token_ids"),
    ({"prompt_logprobs": -1}, "prompt_logprobs"),
    ({"prompt_logprobs": limits.TOP_LOGPROBS + 1}, "prompt_logprobs"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ({"truncation_side": "middle"}, "truncation_side"),
    ({"priority": 2**31}, "priority"),
    ({"repetition_detection": {"max_pattern_size": 4}}, "max_pattern_size"),
    ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
    ({"temprature": 0}, "temprature"),
]
ONLY_COMPLETIONS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[]]}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt"),
    ({"prompt": [5, 320]}, "prompt"),
    ({"prompt": [[5], [-1]]}, "prompt"),
    ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
    ({"prompt": [[5] * 1000] * 8, "n": 128, "echo": True, "logprobs": 5}, "echo"),
    ({"prompt": [[5] * 1000] * 8, "n": 128, "prompt_logprobs": 5}, "prompt_logprobs"),
    ({"prompt": [[5] * 1000] * 200, "prompt_logprobs": 20}, "prompt_logprobs"),
    ({"logprob_token_ids": [-1], "logprobs": 0}, "logprob_token_ids"),
    ({"truncate_prompt_tokens": 1025}, "truncate_prompt_tokens"),
    ({"suffix": "end"}, "suffix"),
    ({"logprobs": limits.TOP_LOGPROBS + 1}, "logprobs"),
    ({"n": 3, "best_of": 2}, "best_of"),
    ({"best_of": 2, "stream": True}, "best_of"),
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
ONLY_CHAT = [
    ({"messages": []}, "messages"),
    ({"messages": ["hi"]}, "messages[0]"),
    ({"messages": [{"role": "user"}]}, "messages[0]"),
    ({"messages": [{"role": "robot", "content": "hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
    ({"max_completion_tokens": 0}, "max_completion_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"reasoning_effort": "huge"}, "reasoning_effort"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"add_generation_prompt": True, "continue_final_message": True}, "messages"),
    ({"tools": [WEATHER, WEATHER]}, "tools"),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": WEATHER}, "tool_choice"),
]
BASIC = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": HELLO}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        pytest.param(path, fields, param, id=f"{path.split('/')[2]}-{param}")
        for path, own in [(COMPLETIONS, ONLY_COMPLETIONS), (CHAT, ONLY_CHAT)]
        for fields, param in SHARED + own
    ],
)
def test_a_bad_field_is_a_400_that_names_it(server, path, fields, param):
    error = refusal(server.http.post(path, json=BASIC[path] | {"stream": True} | fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"suffix": "", "use_beam_search": False, "length_penalty": 1.0, "user": "u", "stop": ""}
    idle |= {"session_id": "s", "stream_interval": 4, "vllm_xargs": {}, "priority": -3}
    idle |= {"repetition_detection": {"max_pattern_size": 0, "min_count": 0}}
    assert complete(server, seed=1, **idle)["choices"] == complete(server, seed=1)["choices"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "JSON"),
        (b"{'prompt': 'a'}", "JSON"),
        (b'["a"]', "object"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (rb'{"prompt": "\ud800 and so on"}', "JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "JSON"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", ""),
        (b'{"user": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
        (b'{"user": [' + b"[]," * limits.JSON_PARTS + b"[]]}", "objects, arrays and keys"),
        (json.dumps(dict.fromkeys(range(limits.FIELDS + 1), 1)).encode(), "fields"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_a_400(server, content, words):
    assert words in refusal(server.http.post(COMPLETIONS, content=content))["message"]


def test_brackets_in_a_string_are_not_nesting(server):
    assert (
        complete(server, '\\"' + "[{" * 200 + "\\", max_tokens=1)["usage"]["prompt_tokens"] == 403
    )


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_a_413(server, chunked):
    content = json.dumps({"prompt": "a" * limits.BODY_BYTES}).encode()
    response = server.http.post(COMPLETIONS, content=iter([content]) if chunked else content)
    assert "8 MiB" in refusal(response, 413)["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": [5] * 1000, "max_tokens": 25}),
        (COMPLETIONS, {"prompt": [5] * 1_000_000}),
        (COMPLETIONS, {"prompt": "word " * 1_000_000}),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 1024}),
        (CHAT, {"messages": [{"role": "user", "content": "7" * 1024}]}),
    ],
    ids=range(5),
)
def test_a_request_beyond_the_context_is_refused_not_clamped(server, path, body):
    error = refusal(server.http.post(path, json=body))
    assert error["code"] == "context_length_exceeded" and "1024" in error["message"]


def test_a_request_that_just_fits_is_served(server):
    assert (
        complete(server, [5] * 1022, max_tokens=2, ignore_eos=True)["usage"]["total_tokens"] == 1024
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("target", [{"model": "nope"}, {"model": "base:nope"}, {"lora": "nope"}])
def test_an_unknown_name_is_a_404_never_the_base_model(server, target, stream):
    response = server.http.post(COMPLETIONS, json={"prompt": "a", "stream": stream} | target)
    assert refusal(response, 404)["code"] == "model_not_found"


def test_two_adapters_in_one_request_are_a_400(server):
    response = server.http.post(COMPLETIONS, json={"prompt": "a", "model": "red", "lora": "blue"})
    assert "blue" in refusal(response)["message"]


def test_a_bias_for_a_row_that_is_never_sampled_is_refused(piece_server):
    response = piece_server.http.post(
        COMPLETIONS, json={"prompt": "a", "logit_bias": {ROWS - 1: 9}}
    )
    assert refusal(response)["param"] == "logit_bias"


def test_unknown_routes_and_methods_have_the_same_shape(server):
    assert "/v1" in refusal(server.http.post("/completions", json={}), 404)["message"]
    assert "GET /v1/completions" in refusal(server.http.get(COMPLETIONS), 405)["message"]
