"""On /v1/responses a thought is an item of its own, even without --reasoning-parser."""

import pytest

from tests.app.api.families import FAMILIES, TAGS
from tests.app.api.pieces import ASK, ROWS, WEATHER, make_piece_tokenizer, train_reply
from tests.app.api.responses_client import respond, respond_both_ways, summary, text_of
from tests.app.api.test_responses import FLAT_WEATHER, LOGPROBS, OSLO, prompt_of, spelt
from tests.support.models import make_model
from tests.support.server import Server

# The prompt opens the caller's thought. The talker opens its own, in plain text.
CALLER = {"model": "caller", "input": ASK, "tools": [FLAT_WEATHER], "temperature": 0}
TALKER = {"model": "talker", "input": ASK, "temperature": 0}
THOUGHT = ("reasoning", "Hm, look.")


@pytest.fixture(scope="module")
def family_tokenizer():
    return make_piece_tokenizer(TAGS)


@pytest.fixture(scope="module")
def thinkers(tmp_path_factory, family_tokenizer):
    model = make_model(tmp_path_factory.mktemp("model"), vocab_size=ROWS, initializer_range=0.2)
    family_tokenizer.save_pretrained(model)
    adapters = tmp_path_factory.mktemp("thinkers")
    lessons = {
        "caller": (FAMILIES["qwen3.5"], [WEATHER], FAMILIES["qwen3.5"].reply),
        "talker": (FAMILIES["pythonic"], None, "<seed:think>Hm, look.</seed:think>\n\nk é."),
    }
    for name, (family, tools, reply) in lessons.items():
        options = {"chat_template": family.template, "add_generation_prompt": True}
        prompt = family_tokenizer.apply_chat_template(ASK, tools, tokenize=False, **options)
        train_reply(model, adapters / name, family_tokenizer, prompt, reply + "</s>")
        (adapters / name / "chat_template.jinja").write_text(family.template)
    with Server(model, "--adapters", adapters) as running:
        yield running


def reasoning_tokens(answer):
    return answer["usage"]["output_tokens_details"]["reasoning_tokens"]


def test_a_thought_comes_before_the_answer_or_the_call_and_is_counted(thinkers):
    talked = respond_both_ways(thinkers, **TALKER)
    assert summary(talked) == [THOUGHT, ("message", "k é.")]
    assert reasoning_tokens(talked) == len("Hm, look.")
    assert summary(respond_both_ways(thinkers, **CALLER)) == [THOUGHT, ("function_call", OSLO)]


def test_a_reply_cut_in_its_thought_has_no_message(thinkers):
    answer = respond_both_ways(thinkers, **CALLER, max_output_tokens=3)
    assert summary(answer) == [("reasoning", "Hm,")]
    assert answer["status"] == answer["output"][0]["status"] == "incomplete"


def test_log_probabilities_leave_out_the_thought_and_its_tags(thinkers):
    assert spelt(respond_both_ways(thinkers, **TALKER, include=LOGPROBS)["output"][1]) == "k é."


def test_text_format_begins_where_the_thought_ends(thinkers):
    text = {"format": {"type": "json_schema", "name": "seven", "schema": {"const": 7}}}
    assert summary(respond_both_ways(thinkers, **TALKER, text=text)) == [THOUGHT, ("message", "7")]


def test_a_thought_can_be_hidden_limited_or_switched_off(thinkers):
    hidden = respond_both_ways(thinkers, **TALKER, include_reasoning=False)
    assert summary(hidden) == [("message", "k é.")] and reasoning_tokens(hidden) > 0
    one_call = CALLER | {"tool_choice": "required", "parallel_tool_calls": False}
    limited = respond(thinkers, **one_call, thinking_token_budget=3)
    assert text_of(limited["output"][0]) == "Hm," and reasoning_tokens(limited) == 3
    off = respond(thinkers, **one_call, reasoning={"effort": "none"})
    assert [item["type"] for item in off["output"]] == ["function_call"]
    assert (reasoning_tokens(off), off["reasoning"]["effort"]) == (0, "none")


def test_a_thought_that_is_sent_back_reaches_the_template(thinkers, family_tokenizer):
    thought, call = respond(thinkers, **CALLER)["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "wet"}
    summarised = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm, look."}]}
    for item in thought, summarised:
        tokens = prompt_of(thinkers, [*ASK, item, call, result], model="caller")
        assert "[assistant]<think>Hm, look.</think><tool_call>" in family_tokenizer.decode(tokens)
