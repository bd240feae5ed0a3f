"""Every chat template that TRL ships takes a conversation with tools, and `tool_choice: "auto"`."""

import shutil
from importlib import metadata

import pytest

from tests.app.api.client import CHAT, chat
from tests.app.api.test_tools import CLOCK, WEATHER, calls_of
from tests.support.models import make_adapter, make_model
from tests.support.server import Server

pytestmark = pytest.mark.external


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


QUESTION = {"role": "user", "content": "Is it raining?"}
MOSS, VOSS = (call(f"call_{city}", "weather", f'{{"city": "{city}"}}') for city in ("Moss", "Voss"))
HISTORIES = [
    (
        [QUESTION, {"role": "assistant", "tool_calls": [MOSS]}, result("call_Moss", "drizzle")],
        ["Moss", "drizzle"],
    ),
    (
        [
            {"role": "system", "content": "Be brief."},
            {"role": "developer", "content": "Use metres."},
            QUESTION,
            {"role": "assistant", "content": "Looking.", "tool_calls": [MOSS, VOSS]},
            result("call_Voss", "sleet"),
            result("call_Moss", "drizzle"),
            {"role": "assistant", "content": "It is wet."},
            {"role": "user", "content": "Since when?"},
            {"role": "assistant", "content": "", "tool_calls": [call("3", "clock", "")]},
            result("3", "half past four"),
        ],
        ["Moss", "Voss", "sleet", "drizzle", "Since when?", "half past four"],
    ),
]
OPENINGS = {
    "qwen2_5": '<tool_call>\n{"name"',
    "qwen3_instruct_2507": '<tool_call>\n{"name"',
    "qwen3_coder": "<tool_call>\n<function=",
    "qwen3_5_nothink": "<tool_call>\n<function=",
    "gemma4_v7": "<|tool_call>call:",
    "laguna": "<tool_call>weather",
    "llama3_1": '{"name": "weather", "parameters"',
    "mistral_medium_3_5": "[TOOL_CALLS]weather",
    "lfm2_v2": "<|tool_call_start|>[weather(",
    "olmo3_instruct": "<function_calls>weather(",
    "mistral": '{"name": "weather", "arguments"',
    "deepseekv3_v2": '{"name": "weather", "arguments"',
    "smollm2": '{"name": "weather", "arguments"',
}


@pytest.fixture(scope="module")
def templates():
    files = [file for file in metadata.files("trl") if file.parent.name == "chat_templates"]
    found = {file.stem: file.locate() for file in files if file.suffix == ".jinja"}
    assert len(found) > 100
    return found


@pytest.fixture(scope="module")
def trl_server(templates, tmp_path_factory):
    """Serves each template with an adapter of its name."""
    folder = tmp_path_factory.mktemp("trl")
    model = make_model(folder / "model", max_position_embeddings=8192)
    adapter = make_adapter(model, folder / "adapter")
    for name, file in templates.items():
        shutil.copytree(adapter, folder / "adapters" / name)
        shutil.copy(file, folder / "adapters" / name / "chat_template.jinja")
    with Server(model, "--adapters", folder / "adapters", "--reasoning-parser", "auto") as running:
        yield running


@pytest.mark.parametrize(("messages", "marks"), HISTORIES, ids=["one call", "several calls"])
def test_calls_and_results_reach_the_prompt_and_auto_is_accepted(
    trl_server, templates, messages, marks
):
    bare = {"type": "function", "function": {"name": "reset_all"}}
    body = {"messages": messages, "tools": [WEATHER, CLOCK, bare], "return_prompt_text": True}
    faults = {}
    for name in templates:
        response = trl_server.http.post(CHAT, json=body | {"model": name, "max_tokens": 2})
        prompt = response.json().get("prompt_text", "")
        if lost := [mark for mark in ["Is it raining?", "reset_all", *marks] if mark not in prompt]:
            faults[name] = lost if response.is_success else response.text
    assert not faults


def test_every_template_can_be_made_to_call_a_tool(trl_server, templates):
    body = {"tools": [WEATHER], "tool_choice": WEATHER, "thinking_token_budget": 2, "seed": 1}
    for name in templates:
        (choice,) = chat(trl_server, [QUESTION], model=name, **body)["choices"]
        assert len(calls_of(choice)) == 1, name


@pytest.mark.parametrize(("name", "opening"), OPENINGS.items())
def test_a_model_is_held_to_the_format_of_its_family(trl_server, name, opening):
    body = {"tools": [WEATHER], "tool_choice": WEATHER, "thinking_token_budget": 0, "seed": 1}
    answer = chat(trl_server, [QUESTION], model=name, logprobs=True, **body)
    tokens = answer["choices"][0]["logprobs"]["content"]
    assert opening in b"".join(bytes(token["bytes"]) for token in tokens).decode()
