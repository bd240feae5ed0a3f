from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.generation.chat.call_formats import HERMES, PLAIN
from app.generation.chat.call_grammar import call_grammar
from app.generation.chat.calls import CallParser
from app.generation.chat.reply import ReplyParser
from app.generation.chat.thinking import ThinkingSplitter
from app.generation.chat.thinking_grammar import Vocabulary, after_thinking, free_answer
from app.generation.chat.thinking_tags import GEMMA4, MISTRAL, THINK
from app.generation.job import ChoiceDelta
from app.generation.json_schema import json_grammar
from app.generation.lark_grammar import choice_grammar
from engines.matcher import compile_matcher
from tests.app.generation.chat.samples import TOOLS, TWO_CALLS
from tests.support.schemas import forced_text

CALL = '<tool_call>\n{"name": "get-time", "arguments": {}}\n</tool_call>'
NUMBER = json_grammar({"type": "integer"})
CASES = [
    (THINK, "possible", "<think>\nHm, 1 < 2.\n</think>\n\n Yes.\n", "Hm, 1 < 2.", " Yes.\n", 0),
    (THINK, "possible", "\n<think></think>Yes.", "", "Yes.", 0),
    (THINK, "possible", " <thin air", "", " <thin air", 0),
    (THINK, "possible", "<thi", "", "<thi", 0),
    (THINK, "possible", "Write <think>a</think>.", "", "Write <think>a</think>.", 0),
    (THINK, "open", "Hm.\n</think>\nA </think>", "Hm.", "A </think>", 0),
    (THINK, "open", "It never ends </thi", "It never ends </thi", "", 0),
    (THINK, "open", f"Say {CALL}?</think>\n\n{CALL}", f"Say {CALL}?", "", 1),
    (MISTRAL, "possible", "[THINK][a][/THINK][b]", "[a]", "[b]", 0),
    (GEMMA4, "possible", "<|channel>thought\nHm.\n<channel|>Yes.", "Hm.", "Yes.", 0),
]


def read(tags, start, pieces, *, separate=True, hidden=(), form=HERMES):
    """Read a reply in which each character is a token."""
    splitter = ThinkingSplitter(tags, start, separate=separate, hidden=hidden)
    parser = ReplyParser(splitter, form and CallParser(form, TOOLS), separate=separate)
    texts, at = {"reasoning": "", "content": "", "call": "", "arguments": ""}, 0
    for i, piece in enumerate(pieces):
        offsets = array("q", range(at, at := at + len(piece)))
        reason = "stop" if i == len(pieces) - 1 else None
        for part in parser.push(
            ChoiceDelta(0, not i, piece, offsets=offsets, finish_reason=reason)
        ):
            assert part.text
            texts[part.kind] += part.text
    return texts["reasoning"], texts["content"], parser.call_count, parser.reasoning_tokens


@pytest.mark.parametrize(("tags", "start", "text", "thought", "answer", "calls"), CASES)
def test_a_reply_splits_the_same_wherever_it_is_cut(tags, start, text, thought, answer, calls):
    whole = read(tags, start, [text])
    assert whole[:3] == (thought, answer, calls)
    assert read(tags, start, list(text)) == whole
    for at in range(len(text) + 1):
        assert read(tags, start, [text[:at], text[at:]]) == whole
        assert read(tags, start, [*text[:at], ""]) == read(tags, start, [text[:at]])


@given(
    pieces=st.lists(st.sampled_from(["<think>", "</think>", "</thi", "nk>", *" \n<a"]), min_size=1),
    start=st.sampled_from(["open", "possible"]),
)
def test_without_the_flag_the_content_is_the_reply(pieces, start):
    text = "".join(pieces)
    assert read(THINK, start, pieces, separate=False)[:2] == ("", text)
    assert read(THINK, start, pieces) == read(THINK, start, [text])


def test_only_the_tokens_between_the_tags_are_counted():
    assert read(THINK, "possible", ["\n<think> abc </think> de"])[3] == 5
    assert read(THINK, "open", ["abc"])[3] == 3
    assert read(THINK, "possible", ["abc"])[3] == 0


def test_without_the_flag_special_tags_stay_hidden_and_a_bare_call_may_follow_them():
    text = f"[THINK]Hm.[/THINK]{TWO_CALLS[PLAIN]}"
    options = {"separate": False, "hidden": ["[THINK]", "[/THINK]"], "form": PLAIN}
    assert read(MISTRAL, "possible", list(text), **options)[:3] == ("", "Hm.", 2)


@pytest.mark.parametrize(
    ("prompt", "continued", "start"),
    [
        ("[assistant]<think>\n", None, "open"),
        ("[assistant]<think>\n\n</think>\n\n", None, "closed"),
        ("[user]<think>[assistant]", None, "possible"),
        ("[assistant]<think>Well", "<think>Well", "open"),
        ("[assistant]<think>\nWell", "Well ", "open"),
        ("[assistant]<think>Hm</think>Well", "<think>Hm</think>Well", "closed"),
        ("[user]<think>[assistant]Well", "Well", "closed"),
    ],
)
def test_the_prompts_end_says_whether_a_thought_is_open(prompt, continued, start):
    assert THINK.start_after(prompt, continued) == start


def wrapped(writer, answer, start="possible", budget=None, tags=THINK):
    vocabulary = Vocabulary(writer.added, writer.vocabulary.vocab_size, [writer.end])
    return after_thinking(answer, tags, start, budget, vocabulary)


@pytest.mark.parametrize("tags", [THINK, MISTRAL, GEMMA4])
@pytest.mark.parametrize(("answer", "text"), [(NUMBER, "12"), (choice_grammar(["a b"]), "a b")])
def test_a_grammar_holds_from_where_the_thought_ends(writer, tags, answer, text):
    thought = f"\nHm, {{not}} JSON.\n{tags.closing}\n\n"
    possible, opened = (wrapped(writer, answer, start, tags=tags) for start in ("possible", "open"))
    assert writer.allows(opened, thought + text) and not writer.allows(opened, text)
    assert writer.allows(possible, tags.full_opening + thought + text)
    assert writer.allows(possible, text)
    assert not writer.allows(opened, thought + "No.")
    assert writer.after(opened, [*writer.encode("Hm"), writer.end]) is None


@pytest.mark.parametrize("form", TWO_CALLS, ids=lambda form: type(form).__name__)
def test_a_thought_may_draft_a_call_that_the_grammar_would_refuse(writer, form):
    tools, call = list(TOOLS.values()), form.write([{"name": "get-time", "arguments": {}}])
    calls = call_grammar(form, tools, writer.added, parallel=False, optional=True, thinking=THINK)
    grammar, wrong = wrapped(writer, calls), call.replace("get-time", "other")
    for answer in (call, "No."):
        assert writer.allows(grammar, f"<think>\n{wrong}\n</think>\n\n{answer}")
        assert writer.allows(grammar, answer)
    assert not writer.allows(grammar, f"<think>\n{call}\n</think>\n\n{wrong}")


@pytest.mark.parametrize("budget", [0, 1, 12])
@pytest.mark.parametrize("start", ["open", "possible"])
def test_a_budget_closes_the_thought_and_leaves_the_answer_free(writer, budget, start):
    grammar = wrapped(writer, free_answer(THINK), start, budget)
    opening = "<think>" if start == "possible" else ""
    assert writer.allows(grammar, f"{opening}{'x' * budget}</think>\n\n{'y' * 40}")
    assert writer.after(grammar, writer.encode(opening + "x" * (budget + 1))) is None
    if budget > 10:
        assert writer.allows(grammar, f"{opening}x</think>y")
    if start == "possible":
        assert writer.allows(grammar, "y" * 40)
        assert not writer.allows(grammar, f"\n\n<think>{'x' * 40}")


def test_a_long_forced_text_after_a_thought_is_never_written_out(writer):
    grammar = wrapped(writer, json_grammar(forced_text(100)), "open", budget=40)
    matcher = compile_matcher(writer.vocabulary, grammar)
    assert matcher.consume_tokens(writer.encode('x</think>{"a": true'))
    assert not matcher.compute_ff_tokens()
