"""POST /v1/responses on real servers. Chat is the reference for prompts and sampling."""

import json
import re

import openai
import pytest

from app.api import limits
from tests.app.api.client import chat, json_format, refusal
from tests.app.api.pieces import ASK, WEATHER
from tests.app.api.responses_client import RESPONSES, respond, respond_both_ways, summary, text_of
from tests.app.api.test_sdk import Verdict, Weather

FLAT_WEATHER = {"type": "function", **WEATHER["function"]}
FLAT_CLOCK = {"type": "function", "name": "clock", "parameters": None, "strict": None}
CALLER = {"model": "hermes", "input": ASK, "tools": [FLAT_WEATHER], "temperature": 0}
OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'
LOGPROBS = ["message.output_text.logprobs"]
END_TOKEN = 2


def prompt_of(server, input, **body):
    answer = respond(server, input, max_output_tokens=1, return_token_ids=True, **body)
    return answer["prompt_token_ids"]


def chat_prompt_of(server, messages, **body):
    return chat(server, messages, max_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]


def spelt(item):
    return bytes(b for entry in item["content"][0]["logprobs"] for b in entry["bytes"]).decode()


@pytest.mark.parametrize("address", [{"model": "red"}, {"model": "base:red"}, {"lora": "red"}])
def test_an_adapter_answers_as_it_does_in_chat(server, address):
    sampling = {"seed": 5, "temperature": 0.9, "top_k": 30, "min_p": 0.01, "top_p": 0.9}
    sampling |= {"repetition_penalty": 1.2, "logit_bias": {"70": 2}, "ignore_eos": True}
    sampling |= {"return_token_ids": True}
    expected = chat(server, model="red", max_tokens=12, **sampling)
    (choice,) = expected["choices"]
    answer = respond_both_ways(server, max_output_tokens=12, **address, **sampling)
    assert summary(answer) == [("message", choice["message"]["content"])]
    assert (answer["model"], answer["seed"]) == ("red", 5)
    assert answer["token_ids"] == choice["token_ids"]
    assert answer["batching"]["adapter_digest"] == expected["batching"]["adapter_digest"]
    assert answer["usage"]["total_tokens"] == expected["usage"]["total_tokens"]


def test_a_cut_reply_is_incomplete_and_its_drawn_seed_replays_it(server):
    body = {"max_output_tokens": 8, "ignore_eos": True}
    drawn = respond(server, **body)
    answer = respond_both_ways(server, seed=drawn["seed"], **body)
    assert summary(answer) == summary(drawn)
    assert answer["status"] == answer["output"][0]["status"] == "incomplete"
    assert answer["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_reply_without_text_is_an_empty_final_answer(server):
    answer = respond_both_ways(server, logit_bias={END_TOKEN: 100}, include=LOGPROBS)
    assert (answer["status"], summary(answer)) == ("completed", [("message", "")])
    assert answer["output"][0]["phase"] == "final_answer"


def test_usage_counts_cached_tokens_and_the_metrics_and_log_count_the_request(server):
    before = server.metric("loraplex_requests_total", outcome="ok")
    for _ in range(2):
        usage = respond(server, "a long question " * 20, max_output_tokens=1)["usage"]
    assert 0 < usage["input_tokens_details"]["cached_tokens"] <= usage["input_tokens"]
    assert server.metric("loraplex_requests_total", outcome="ok") == before + 2
    assert re.search(rf"{RESPONSES}.*prompt_tokens={usage['input_tokens']}", server.log)


def test_neighbouring_items_of_one_speaker_become_one_message(server):
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]
    written = [{"type": "output_text", "text": "d", "annotations": []}]
    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": parts, "id": "msg_1"},
        {"role": "user", "content": "c"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "xyz"},
        {"role": "assistant", "content": written, "phase": "commentary", "status": "completed"},
        {"role": "assistant", "content": "e", "phase": "final_answer"},
        {"role": "user", "content": "f"},
    ]
    turns = [("system", "Be brief.\n\nBe kind."), ("user", "a\nb\n\nc"), ("assistant", "d\n\ne")]
    messages = [{"role": role, "content": text} for role, text in [*turns, ("user", "f")]]
    assert prompt_of(server, items, instructions="Be brief.") == chat_prompt_of(server, messages)


def test_template_variables_reach_the_template(piece_server, piece_hf):
    prompt = prompt_of(piece_server, "a", chat_template_kwargs={"mood": "GLAD"})
    assert "GLAD" in piece_hf.decode(prompt)


@pytest.mark.parametrize("model", ["base", "hermes"])
def test_output_sent_back_with_results_gives_the_prompt_that_chat_gives(piece_server, model):
    output = respond(piece_server, **CALLER)["output"]
    items, calls, results = [*ASK, *output], [], []
    for call in output[1:]:
        wet = [{"type": "input_text", "text": "wet"}]
        items.append({"type": "function_call_output", "call_id": call["call_id"], "output": wet})
        function = {"name": call["name"], "arguments": call["arguments"]}
        calls.append({"id": call["call_id"], "function": function})
        results.append({"role": "tool", "tool_call_id": call["call_id"], "content": "wet"})
    turn = {"role": "assistant", "content": text_of(output[0]), "tool_calls": calls}
    body = {"model": model, "tool_choice": "required"}
    expected = chat_prompt_of(piece_server, [*ASK, turn, *results], tools=[WEATHER], **body)
    assert prompt_of(piece_server, items, tools=[FLAT_WEATHER], **body) == expected


def test_text_and_each_call_are_items_of_their_own(piece_server):
    answer = respond_both_ways(piece_server, **CALLER)
    message, first, second = answer["output"]
    assert (text_of(message).strip(), message["phase"]) == ("Let me see.", "commentary")
    assert summary(answer)[1:] == [("function_call", OSLO), ("function_call", ROME)]
    assert first["name"] == "weather" and first["call_id"] != second["call_id"]
    assert answer["status"] == "completed"


def test_a_call_that_was_cut_is_text_in_an_incomplete_message(piece_server):
    whole = respond(piece_server, **CALLER)["usage"]["output_tokens"]
    answer = respond_both_ways(piece_server, **CALLER, max_output_tokens=whole - 8)
    assert [item["status"] for item in answer["output"]] == ["completed", "completed", "incomplete"]
    assert [item["type"] for item in answer["output"]] == ["message", "function_call", "message"]


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "clock"}),
        ({"type": "function", "name": "clock"}, {"clock"}),
        (
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "weather"}],
            },
            {"weather"},
        ),
    ],
)
def test_tool_choice_forces_a_call(server, choice, names):
    body = {"tools": [FLAT_WEATHER, FLAT_CLOCK], "parallel_tool_calls": False}
    answer = respond_both_ways(server, tool_choice=choice, **body)
    (call,) = answer["output"]
    assert call["name"] in names and isinstance(json.loads(call["arguments"]), dict)
    assert answer["tool_choice"] == choice


def test_tool_choice_none_leaves_the_tools_out(server):
    assert prompt_of(server, "a", tools=[FLAT_WEATHER], tool_choice="none") == prompt_of(
        server, "a"
    )


def test_a_tool_in_a_namespace_is_called_and_sent_back_by_both_names(piece_server, piece_hf):
    space = {"type": "namespace", "name": "sky", "description": "About the sky."}
    tools = [FLAT_WEATHER, space | {"tools": [FLAT_WEATHER, FLAT_CLOCK]}]
    choice = {"type": "function", "name": "weather", "namespace": "sky"}
    (call,) = respond_both_ways(piece_server, tools=tools, tool_choice=choice)["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    shown = piece_hf.decode(prompt_of(piece_server, ASK, tools=tools, tool_choice=choice))
    assert "sky__clock" in shown and shown.count("About the sky.") == 1
    assert "sky__weather" in piece_hf.decode(prompt_of(piece_server, [*ASK, call], model="hermes"))


def test_a_custom_tool_gets_plain_text_and_takes_it_back(piece_server, piece_hf):
    tools = [{"type": "custom", "name": "weather"}]
    answer = respond_both_ways(piece_server, **CALLER | {"tools": tools})
    assert summary(answer)[1:] == [("custom_tool_call", "Oslo"), ("custom_tool_call", "Rome")]
    call = answer["output"][1]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "wet"}
    prompt = piece_hf.decode(prompt_of(piece_server, [*ASK, call, result], model="hermes"))
    assert '{"input": "Oslo"}' in prompt and "wet" in prompt


def test_a_custom_tools_regex_is_enforced(server):
    regex = {"type": "grammar", "syntax": "regex", "definition": r'[ab]{3}"\n|x'}
    tool = {"type": "custom", "name": "note"}
    body = {"tools": [tool | {"format": regex}], "tool_choice": tool}
    inputs = {text_of(respond(server, seed=seed, **body)["output"][0]) for seed in range(6)}
    assert len(inputs) > 1 and all(re.fullmatch(regex["definition"], text) for text in inputs)


def test_a_custom_tools_lark_grammar_is_shown_and_the_response_says_free_text(server, tiny_hf):
    lark = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    body = {
        "tools": [{"type": "custom", "name": "edit", "format": lark}],
        "tool_choice": "required",
    }
    answer = respond(server, max_output_tokens=1, return_token_ids=True, **body)
    assert "start: PATCH" in tiny_hf.decode(answer["prompt_token_ids"])
    assert answer["tools"][0]["format"] == {"type": "text"}


def test_text_format_and_vllms_constraints_are_enforced(server):
    form = {"type": "json_schema", "name": "city", "schema": FLAT_WEATHER["parameters"]}
    answer = respond_both_ways(server, text={"format": form})
    assert text_of(answer["output"][0]) in (OSLO, ROME)
    assert answer["text"]["format"].items() >= form.items()
    answer = respond(server, text={"format": {"type": "json_object"}}, max_output_tokens=2)
    assert text_of(answer["output"][0]).startswith("{")
    answer = respond(server, structured_outputs={"choice": ["yes"]})
    assert summary(answer) == [("message", "yes")]


@pytest.mark.parametrize("length", [12, 220], ids=["short", "written in pieces"])
def test_log_probabilities_are_those_of_chat(server, length):
    schema = {"type": "string", "pattern": "^(é|中|the| ){500}$"}
    body = {"model": "red", "seed": 2, "top_logprobs": 20}
    in_chat = {"logprobs": True, "max_tokens": length, "response_format": json_format(schema)}
    (expected,) = chat(server, **in_chat, **body)["choices"]
    body["text"] = {"format": {"type": "json_schema", "schema": schema}}
    (message,) = respond_both_ways(server, max_output_tokens=length, **body)["output"]
    entries = message["content"][0]["logprobs"]
    assert spelt(message) == text_of(message) == expected["message"]["content"]
    assert entries == expected["logprobs"]["content"][: len(entries)]


def test_log_probabilities_cover_only_the_text_of_a_message(piece_server):
    whole = respond(piece_server, **CALLER)["usage"]["output_tokens"]
    cut = respond_both_ways(piece_server, **CALLER, include=LOGPROBS, max_output_tokens=whole - 8)
    for message in cut["output"][::2]:
        assert spelt(message) == text_of(message)
    stopped = respond_both_ways(piece_server, **CALLER, include=LOGPROBS, stop=["et x", "e se"])
    assert spelt(stopped["output"][0]) == text_of(stopped["output"][0]) == "Let m"
    assert stopped["stop_reason"] == "e se"


def test_fields_that_cannot_change_the_answer_are_accepted(server):
    extras = {
        "store": True,
        "background": False,
        "previous_response_id": None,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "medium"},
        "truncation": "disabled",
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": "1"},
        "metadata": {"job": "7"},
        "stream_options": {"include_obfuscation": False},
        "service_tier": "auto",
        "user": "someone",
        "tools": [],
    }
    answer = respond(server, seed=1, max_output_tokens=6, **extras)
    assert summary(answer) == summary(respond(server, seed=1, max_output_tokens=6))
    assert (answer["store"], answer["metadata"]) == (False, {"job": "7"})


IMAGE = {"type": "input_image", "image_url": "data:,"}
RESULT = {"type": "function_call_output", "call_id": "lost", "output": "wet"}
HUGE = {"description": "a" * limits.SCHEMA_BYTES}
MANY = [FLAT_CLOCK | {"name": f"clock{i}"} for i in range(limits.TOOLS)]
REFUSALS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
    ({"conversation": {"id": "conv_1"}}, "conversation", "whole conversation"),
    ({"background": True}, "background", "stream it"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "`instructions`"),
    ({"truncation": "auto"}, "truncation", "Leave early items out"),
    ({"n": 2}, "n", "several requests"),
    ({"max_tokens": 2}, "max_tokens", "`max_output_tokens`"),
    ({"response_format": {"type": "json_object"}}, "response_format", "`text.format`"),
    ({"temprature": 1}, "temprature", "spelling"),
    ({"input": None}, "input", "required"),
    ({"input": []}, "input", "Add a message"),
    ({"input": 5}, "input", "list"),
    ({"input": ["a"]}, "input[0]", "object"),
    ({"input": [{"role": "user"}]}, "input[0].content", "required"),
    ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role", "'user'"),
    ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]", "no images"),
    ({"input": [RESULT | {"output": [IMAGE]}]}, "input[0].output[0]", "no images"),
    ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "whole conversation"),
    ({"input": [{"id": "msg_1"}]}, "input[0]", "whole conversation"),
    ({"input": [{"type": "web_search_call"}]}, "input[0]", "Send messages"),
    ({"input": [{"type": ["message"]}]}, "input[0]", "needs a `type`"),
    ({"input": [*ASK, RESULT]}, "input[1].call_id", "whole conversation"),
    ({"input": ASK * (limits.MESSAGES + 1)}, "input", str(limits.MESSAGES)),
    ({"input": "word " * 2000}, "input", "context length"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]", "runs no tools"),
    ({"tools": [WEATHER]}, "tools[0].name", "required"),
    ({"tools": [FLAT_CLOCK, FLAT_CLOCK]}, "tools", "same name"),
    ({"tools": [FLAT_CLOCK | HUGE]}, "tools", "KiB"),
    ({"tools": [FLAT_CLOCK, {"type": "namespace", "name": "a", "tools": MANY}]}, "tools", "128"),
    ({"tool_choice": "any"}, "tool_choice", '"required"'),
    ({"tool_choice": "required"}, "tool_choice", "Define it"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice", "runs no tools"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
    ({"text": {"format": {"type": "json_schema", "schema": HUGE}}}, "text.format.schema", "KiB"),
    ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "guided_regex", "Keep"),
    ({"reasoning": {"effort": "huge"}}, "reasoning.effort", "'high'"),
    ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "cannot be set"),
]


@pytest.mark.parametrize(("fields", "param", "words"), REFUSALS)
def test_a_refusal_names_the_field_and_the_remedy(server, fields, param, words):
    error = refusal(server.http.post(RESPONSES, json={"input": "a", "stream": True} | fields))
    assert error["param"] == param and words in error["message"], error


def test_a_body_over_the_limit_is_refused(server):
    refusal(server.http.post(RESPONSES, json={"input": "a" * limits.BODY_BYTES}), 413)


def test_stored_state_is_a_404_with_the_remedy(server):
    responses = server.openai.responses
    for ask in responses.retrieve, responses.delete, responses.cancel, responses.input_items.list:
        with pytest.raises(openai.NotFoundError, match="whole conversation"):
            ask("resp_1")
    with pytest.raises(openai.NotFoundError, match="whole conversation"):
        server.openai.conversations.create()


def test_the_openapi_document_lists_only_fields_that_are_accepted(server):
    operation = server.http.get("/openapi.json").json()["paths"][RESPONSES]["post"]
    fields = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert {"input", "seed", "store"} <= fields.keys() and "response_format" not in fields


def test_the_sdks_parse_and_stream_return_the_callers_type(server):
    body = {"model": "green", "input": "hello", "text_format": Verdict, "extra_body": {"seed": 3}}
    parsed = server.openai.responses.parse(**body).output_parsed
    with server.openai.responses.stream(**body) as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == parsed
    assert Verdict.model_validate_json(snapshots[-1]) == parsed


def test_a_tool_round_trip_through_the_sdks_stream(piece_server):
    body = CALLER | {"tools": [openai.pydantic_function_tool(Weather, name="weather")]}
    with piece_server.openai.responses.stream(**body) as stream:
        first = stream.get_final_response()
    calls = first.output[1:]
    assert [call.parsed_arguments for call in calls] == [Weather(city="Oslo"), Weather(city="Rome")]
    body["input"] = [*ASK, *first.output, *(RESULT | {"call_id": c.call_id} for c in calls)]
    second = piece_server.openai.responses.parse(**body, max_output_tokens=1)
    assert second.usage.input_tokens > first.usage.input_tokens + 100
