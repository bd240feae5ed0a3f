"""vLLM's request fields, on /v1/completions. test_refusals.py has their bad values."""

import json
import re
from importlib.metadata import version

import pytest

from app.generation.prompts import max_characters
from tests.app.api.client import COMPLETIONS, choice, complete, parts, refusal, stream
from tests.support.oracle import Oracle

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 4}
TEXT = "every user gets their own result"
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CLOSED_FLAG = FLAG | {"additionalProperties": False}
SUM = r"[0-9](\+[0-9]){1,2}"


@pytest.fixture(scope="module")
def red(tiny_model, tiny_adapters):
    return Oracle(tiny_model, tiny_adapters / "red")


def texts(server, **fields):
    choices = complete(server, n=4, seed=1, max_tokens=60, **fields)["choices"]
    assert {(each["finish_reason"], each["stop_reason"]) for each in choices} == {("stop", None)}
    return [each["text"] for each in choices]


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", CLOSED_FLAG, r'\{"ok": (true|false)\}'),
        ("json", json.dumps(CLOSED_FLAG), r'\{"ok": (true|false)\}'),
        ("regex", r"\d{2}/[a-c]\n", r"[0-9]{2}/[a-c]\n"),
        ("choice", ["yes", 'say "no"', "é🦜"], 'yes|say "no"|é🦜'),
        ("grammar", 'start: DIGIT ("+" DIGIT){1,2}\nDIGIT: /[0-9]/', SUM),
        ("grammar", 'root ::= digit ("+" digit){1,2}\ndigit ::= [0-9]', SUM),
    ],
    ids=["json", "json as text", "regex", "choice", "lark", "gbnf"],
)
def test_both_spellings_of_a_constraint_shape_every_choice(server, kind, value, pattern):
    answers = texts(server, structured_outputs={kind: value})
    assert all(re.fullmatch(pattern, answer) for answer in answers), answers
    assert texts(server, **{f"guided_{kind}": value}) == answers


@pytest.mark.skipif(version("llguidance").startswith("0.7."), reason="it lets the pattern repeat")
def test_the_options_of_json_apply(server):
    options = {"disable_additional_properties": True, "whitespace_pattern": "\t"}
    answers = texts(server, structured_outputs={"json": FLAG} | options, logit_bias={"200": 30})
    assert all(json.loads(answer).keys() == {"ok"} for answer in answers)
    assert all("\t" in answer and " " not in answer for answer in answers)


CHAIN = "".join(f"R{i}: R{i + 1}\n" for i in range(15_000))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "(?=a)a"}, "look-around"),
        ({"guided_regex": r"[^\s\S]"}, "match nothing"),
        ({"guided_grammar": "start: missing"}, "missing"),
        # Only the sandbox ends these two.
        ({"guided_regex": "((x{1000}){1000}){1000}"}, "needs more than"),
        ({"guided_grammar": f'start: R0\n{CHAIN}R15000: "a"'}, "needs more than"),
    ],
    ids=range(5),
)
def test_a_regex_or_grammar_that_cannot_be_enforced_is_a_400(server, fields, words):
    assert words in refusal(server.http.post(COMPLETIONS, json={"prompt": "a"} | fields))["message"]


def test_prompt_logprobs_have_vllms_shape_and_true_ranks(server, red, tiny_hf):
    prompt = tiny_hf.encode(TEXT)
    answer = complete(server, [prompt, [5]], model="red", n=2, prompt_logprobs=2, **GREEDY)
    one, twin, single, _ = answer["choices"]
    assert one["prompt_logprobs"] == twin["prompt_logprobs"] and one["logprobs"] is None
    assert single["prompt_logprobs"] == [None]
    first, *entries = one["prompt_logprobs"]
    assert first is None
    for row, token, entry in zip(red.distributions(prompt)[:-1], prompt[1:], entries, strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(entry) == list(map(str, dict.fromkeys([token, *order[:2]])))
        for key, found in entry.items():
            assert found["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-3)
            assert found["rank"] == order.index(int(key)) + 1
        assert entry[str(token)]["decoded_token"] == tiny_hf.decode([token])


def test_a_stream_has_prompt_logprobs_once_in_its_first_chunk(server):
    first, *rest = parts(stream(server, prompt_logprobs=0, **GREEDY | {"max_tokens": 30}))
    whole = choice(server, prompt_logprobs=0, **GREEDY)["prompt_logprobs"]
    assert [entry and entry.keys() for entry in first["prompt_logprobs"]] == [
        entry and entry.keys() for entry in whole
    ]
    assert not any("prompt_logprobs" in part for part in rest)


@pytest.mark.parametrize(("echoed", "ranked"), [(1, 4), (4, 1)])
def test_echo_and_prompt_logprobs_keep_their_own_numbers_of_alternatives(server, echoed, ranked):
    echo, ranks = {"echo": True, "logprobs": echoed}, {"prompt_logprobs": ranked}
    both = choice(server, **echo, **ranks, **GREEDY)
    alone = choice(server, **echo, **GREEDY)["logprobs"]["top_logprobs"]
    assert [top and top.keys() for top in both["logprobs"]["top_logprobs"]] == [
        top and top.keys() for top in alone
    ]
    assert max(map(len, both["prompt_logprobs"][1:])) == ranked + 1


def test_logprob_token_ids_replace_the_alternatives_of_generated_tokens(server, red):
    listed = {"logprob_token_ids": [300, 7, 7], "return_tokens_as_token_ids": True}
    got = choice(server, model="red", logprobs=1, echo=True, **listed, **GREEDY)
    prompt, tokens = got["prompt_token_ids"], got["token_ids"]
    rows, tops = red.distributions(prompt + tokens), got["logprobs"]["top_logprobs"]
    for position, token in enumerate(prompt[1:] + tokens):
        row = rows[position]
        others = [300, 7] if position >= len(prompt) - 1 else [int(row.argmax())]
        expected = {f"token_id:{i}": row[i].item() for i in (*others, token)}
        assert tops[position + 1] == pytest.approx(expected, abs=1e-3)


def test_only_allowed_token_ids_are_sampled(server):
    got = choice(server, allowed_token_ids=[70, 300], temperature=2, seed=1, max_tokens=30)
    assert (set(got["token_ids"]), got["finish_reason"]) == ({70, 300}, "length")


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, slice(5)),
        ({"truncate_prompt_tokens": -1}, slice(-1020, None)),
    ],
    ids=str,
)
def test_a_prompt_far_beyond_the_context_is_truncated(server, tiny_hf, fields, kept):
    text = "".join(f"the fox {number} " for number in range(2000))
    tokens = tiny_hf.encode(text)
    expected = choice(server, tokens[kept], **GREEDY)
    for prompt in text, tokens:
        answer = complete(server, prompt, echo=True, return_token_ids=True, **fields, **GREEDY)
        (got,) = answer["choices"]
        assert (got["prompt_token_ids"], got["token_ids"]) == (tokens[kept], expected["token_ids"])
        assert got["text"] == tiny_hf.decode(tokens[kept]) + expected["text"]
        assert answer["usage"]["prompt_tokens"] == len(tokens[kept])


def test_a_prompt_that_is_short_enough_is_not_truncated(server):
    fields = {"echo": True, "seed": 1, "prompt": [TEXT, ""]}
    truncated = complete(server, truncate_prompt_tokens=500, **fields)
    assert truncated["choices"] == complete(server, **fields)["choices"]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a" * (max_characters(1024) + 1), "truncate_prompt_tokens": 5},
        {"prompt": "a", "truncate_prompt_tokens": -1, "max_tokens": 1024},
        {"prompt": [5] * 2000, "truncate_prompt_tokens": 1024},
    ],
    ids=["too many characters", "no room", "no room to generate"],
)
def test_what_truncation_cannot_mend_is_refused(server, fields):
    assert refusal(server.http.post(COMPLETIONS, json=fields))["code"] == "context_length_exceeded"


def test_stop_reason_names_the_requests_own_stop_string_or_token(server, tiny_hf):
    (four,), end = tiny_hf.encode("4"), tiny_hf.eos_token_id
    cases = [
        ({"stop": ["9", "45"]}, "45"),
        ({"stop": "45", "include_stop_str_in_output": True}, "45"),
        ({"stop": "9", "stop_token_ids": [four], "guided_regex": "1(234)?"}, four),
        ({"stop_token_ids": [end]}, None),
        ({"stop": "45", "max_tokens": 4}, None),
    ]
    for fields, reason in cases:
        fields = {"guided_regex": "123456", "logit_bias": {four: 100}} | fields
        assert choice(server, **fields)["stop_reason"] == reason
        *running, last = parts(stream(server, **fields))
        assert last["stop_reason"] == reason and not any(part["stop_reason"] for part in running)


def test_token_ids_are_echoed_with_their_special_tokens_as_their_text_is(server, tiny_hf):
    text = "<|im_start|>the fox<|im_end|> jumps"
    fields = {"echo": True, "logprobs": 0, "max_tokens": 0}
    as_text, as_ids = (choice(server, prompt, **fields) for prompt in (text, tiny_hf.encode(text)))
    assert as_ids["text"] == as_text["text"] == text
    assert as_ids["logprobs"]["text_offset"] == as_text["logprobs"]["text_offset"]
