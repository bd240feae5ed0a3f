"""Trained adapters think and call tools, on servers with and without --reasoning-parser."""

import json
import re

import pytest

from tests.app.api.client import CHAT, chat, chat_stream, json_format, parts, post, refusal
from tests.app.api.families import FAMILIES, THINKERS, make_families
from tests.app.api.pieces import ASK, WEATHER
from tests.app.api.test_tools import CALL, OSLO, RESULT, calls_of, streamed_calls
from tests.support.server import Server

STRICT = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
GREEDY = {"tools": [WEATHER], "temperature": 0, "max_tokens": 150}


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return make_families(tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="module")
def parsing(families):
    with Server(families[0], "--adapters", families[1], "--reasoning-parser", "auto") as running:
        yield running


@pytest.fixture(scope="module")
def unparsed(families):
    kwargs = ("--default-chat-template-kwargs", '{"mood": "calm"}')
    with Server(families[0], "--adapters", families[1], *kwargs) as running:
        yield running


def message_of(server, messages=ASK, **body):
    return chat(server, messages, **GREEDY | body)["choices"][0]["message"]


def joined(pieces, field):
    return "".join(piece["delta"].get(field) or "" for piece in pieces)


def prompt_of(server, messages=ASK, **body):
    return chat(server, messages, max_tokens=1, return_prompt_text=True, **body)["prompt_text"]


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize(
    "wish", [{}, {"tools": [STRICT]}, {"tool_choice": "required"}, {"parallel_tool_calls": False}]
)
def test_a_familys_thought_and_call_are_read_with_and_without_a_grammar(parsing, model, wish):
    body, thought = GREEDY | {"model": model} | wish, FAMILIES[model].thought
    (choice,) = chat(parsing, ASK, **body)["choices"]
    message = choice["message"]
    assert calls_of(choice) == [OSLO] and message["content"] is None
    assert message["reasoning"] == message["reasoning_content"] == thought
    pieces = parts(chat_stream(parsing, ASK, **body))
    assert streamed_calls(pieces) == [OSLO] and joined(pieces, "content") == ""
    assert joined(pieces, "reasoning") == joined(pieces, "reasoning_content") == (thought or "")


@pytest.mark.parametrize("model", THINKERS)
@pytest.mark.parametrize("tool", [WEATHER, STRICT])
def test_without_the_flag_the_thought_stays_in_the_content(unparsed, model, tool):
    answer = chat(unparsed, ASK, **GREEDY | {"model": model, "tools": [tool]})
    (choice,) = answer["choices"]
    assert calls_of(choice) == [OSLO] and "reasoning" not in choice["message"]
    assert ("Bern" if model == "qwen3" else "Hm, look.") in choice["message"]["content"]
    assert "</think>" not in choice["message"]["content"], "it is a special token here"
    assert "completion_tokens_details" not in answer["usage"]


@pytest.mark.parametrize("model", ["qwen3.5", "mistral", "pythonic"])
def test_usage_counts_the_thoughts_of_all_choices(parsing, model):
    body = GREEDY | {"model": model, "n": 2}
    usage = chat(parsing, ASK, **body)["usage"]
    # Each letter is a token, and one family has a line break before its closing tag.
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 2 * (9 + (model == "qwen3.5"))
    chunks = chat_stream(parsing, ASK, **body, stream_options={"include_usage": True})
    assert chunks[-1]["usage"]["completion_tokens_details"] == usage["completion_tokens_details"]


@pytest.mark.parametrize("model", THINKERS)
@pytest.mark.parametrize("budget", [0, 4])
def test_a_budget_ends_the_thought_and_the_answer_follows(parsing, model, budget):
    body = GREEDY | {"model": model, "thinking_token_budget": budget, "tool_choice": "required"}
    answer = chat(parsing, ASK, **body, parallel_tool_calls=False)
    assert len(calls_of(answer["choices"][0])) == 1
    counted = answer["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert counted == budget
    assert FAMILIES[model].thought.startswith(answer["choices"][0]["message"]["reasoning"] or "")


def test_a_budget_works_without_tools_and_changes_nothing_until_it_is_reached(parsing):
    free = message_of(parsing, model="qwen3.5", tools=[], max_tokens=6)["reasoning"]
    cut = chat(parsing, ASK, model="qwen3.5", temperature=0, max_tokens=12, thinking_token_budget=3)
    assert cut["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3
    assert free.startswith(cut["choices"][0]["message"]["reasoning"])
    assert (
        message_of(parsing, model="qwen3.5", thinking_token_budget=50)["reasoning"] == "Hm, look."
    )


@pytest.mark.parametrize("model", ["qwen3.5", "mistral"])
@pytest.mark.parametrize(
    ("constraint", "answers"),
    [
        ({"response_format": json_format({"enum": [[1], [2]]})}, {"[1]", "[2]"}),
        ({"structured_outputs": {"choice": ["wet", "dry"]}}, {"wet", "dry"}),
        ({"guided_regex": "[a-b]"}, {"a", "b"}),
    ],
)
def test_structured_output_begins_where_the_thought_ends(
    parsing, unparsed, model, constraint, answers
):
    # The adapters know their reply only after a prompt with tools, so calling one is banned.
    body = {"model": model, "logit_bias": {tool_tag(parsing, model): -100}} | constraint
    message = message_of(parsing, **body)
    assert message["reasoning"] == "Hm, look." and message["content"] in answers
    content = message_of(unparsed, **body)["content"]
    assert content.startswith("Hm, look.") and content.endswith(message["content"])


def tool_tag(server, model):
    tag = "[TOOL_CALLS]" if model == "mistral" else "<tool_call>"
    return str(post(server, "/tokenize", prompt=tag)["tokens"][-1])


def test_without_tools_json_is_never_forced_inside_an_open_thought(parsing):
    body = {"model": "qwen3.5", "response_format": json_format({"const": 7}), "seed": 1, "n": 4}
    for choice in chat(parsing, ASK, **body, thinking_token_budget=20, max_tokens=40)["choices"]:
        assert choice["message"]["reasoning"] and choice["message"]["content"] == "7"


@pytest.mark.parametrize("which", ["parsing", "unparsed"])
def test_include_reasoning_false_leaves_out_the_thought_and_its_logprobs(request, which):
    body = GREEDY | {"model": "qwen3.5", "include_reasoning": False, "logprobs": True}
    server = request.getfixturevalue(which)
    answer = chat(server, ASK, **body)
    assert calls_of(answer["choices"][0]) == [OSLO] and answer["choices"][0]["logprobs"] is None
    text = json.dumps([answer["choices"], parts(chat_stream(server, ASK, **body))])
    assert "Hm" not in re.sub(r'"id": "[^"]*"', "", text)  # A call's id is random letters.


def test_reasoning_effort_switches_thinking_unless_the_template_is_told_itself(parsing):
    def opens(**body):
        return prompt_of(parsing, model="qwen3.5", **body).endswith("<think>\n")

    assert opens() and opens(reasoning_effort="high") and not opens(reasoning_effort="none")
    assert opens(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    assert message_of(parsing, model="qwen3.5", reasoning_effort="none")["reasoning"] is None
    response = parsing.http.post(CHAT, json={"messages": ASK, "reasoning_effort": "huge"})
    assert refusal(response)["param"] == "reasoning_effort"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_a_past_thought_reaches_the_template_under_either_name(parsing, key):
    history = [*ASK, {"role": "assistant", key: "So.", "tool_calls": [CALL]}, RESULT]
    prompt = prompt_of(parsing, history, model="mistral")
    assert '[THINK]So.[/THINK][TOOL_CALLS]weather[ARGS]{"a": "é"}[tool]wet' in prompt


def test_a_requests_template_variables_replace_the_servers(unparsed):
    assert "calm[user]" in prompt_of(unparsed)
    assert "wild[user]" in prompt_of(unparsed, chat_template_kwargs={"mood": "wild"})
