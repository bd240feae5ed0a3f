"""A client's regex, choices or grammar means the same alone and inside another grammar."""

import pytest

from app.generation import gbnf
from app.generation.json_schema import json_grammar, without_additional_properties
from app.generation.lark_grammar import choice_grammar, regex_grammar, written_grammar
from engines.forced_text import forces_only_short_texts
from engines.matcher import byte_tokenizer, compile_matcher
from engines.protocol import Grammar
from tests.engines.native.scheduling.test_fairness import lines_run

BYTES = byte_tokenizer({}, 0)


def matches(grammar, text):
    matcher = compile_matcher(BYTES, grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


CASES = {
    "regex": (regex_grammar(r"^a/\d+\n$"), ["a/12\n"], ["a/12", "a/٣\n"]),
    "regex with Lark's marks": (regex_grammar('a\n#"|/ b'), ['a\n#"', "/ b"], ["a"]),
    "choices": (choice_grammar(["a", "ab", "", "🦜\x7f"]), ["a", "ab", "", "🦜\x7f"], ["b"]),
    "many choices": (choice_grammar([f"n{i}" for i in range(12_000)]), ["n11999"], ["n12000"]),
    "Lark": (written_grammar('?start: "a" /<[a-z]>/ // <[1]>'), ["a<b>"], ["a"]),
    "Lark with harmless words": (
        written_grammar('%llguidance {}\nstart: stop "%llguidance"\nstop: "stop=<[1]>"'),
        ["stop=<[1]>%llguidance"],
        ["stop"],
    ),
    "GBNF": (
        written_grammar('# Lists.\nroot ::= "[" (item-1 | root)? "]"\nitem-1 ::= [a-c]+'),
        ["[[ab]]", "[]"],
        ["[[a]", "[d]"],
    ),
    "GBNF's escapes and dot": (
        written_grammar(r'root ::= "\u00e9ab\u0041\[\\u" . [\u0000-\u001f\-\]]'),
        ["éabA[\\u\n\t", "éabA[\\ux-"],
        ["éabA[\\uxx"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_matches_its_texts_alone_and_embedded(case):
    grammar, good, bad = CASES[case]
    outer = Grammar("lark", f'start: ">" inner\ninner: %lark {{\n{grammar.text}}}')
    assert not grammar.plain and not grammar.forces_little
    for text in good + bad:
        assert matches(grammar, text) == matches(outer, f">{text}") == (text in good), text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "options"),
        ('start: %lark {\n%llguidance {"no_forcing": true}\nstart: "a"\n}', "options"),
        ("start: <[999999]>", "by id"),
        ('start: <a"b> <[1-5]> "c"', "by id"),
        ("start: a\na[max_tokens=3]: /.*/", "max_tokens"),
        ("start: a\na[lazy, temperature # why\n = 2]: /.*/", "temperature"),
        ('start: a\na[stop="x"]: /.*/', "stop"),
        ('root ::= "a', "GBNF"),
        ('answer ::= "a"', "root"),
        (r'root ::= "\ud800"', "not a character"),
        ("root ::= " + "(." * 40 + ")" * 40, "nested"),
        ("root ::= " + "(" * 5000 + ")" * 5000, "nested"),
        ("root ::= " + "." * gbnf.MAX_CHARS, "limited"),
    ],
    ids=range(13),
)
def test_a_grammar_that_cannot_be_kept_in_check_or_read_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        written_grammar(text)


def test_converting_a_chain_of_rules_costs_in_proportion_to_its_length():
    def cost(rules):
        chain = "".join(f"r{i} ::= r{i + 1}\n" for i in range(rules))
        return lines_run(lambda: gbnf.gbnf_to_lark(f'root ::= r0\n{chain}r{rules} ::= "a"'))

    assert cost(400) < 5 * cost(100)


def test_a_whitespace_pattern_counts_as_any_other_pattern():
    grammar = json_grammar({"type": "array"}, whitespace_pattern="( {1000}){1000}")
    assert not grammar.plain and not forces_only_short_texts(grammar.text)


def test_only_objects_that_list_properties_and_say_no_more_are_closed():
    listed, closed = {"properties": {}}, {"properties": {}, "additionalProperties": False}
    kept = {"const": listed, "type": "object"}
    opened = listed | {"additionalProperties": True}
    schema = {"$defs": {"properties": listed}, "anyOf": [{"items": listed}, kept, opened]}
    expected = {"$defs": {"properties": closed}, "anyOf": [{"items": closed}, kept, opened]}
    assert without_additional_properties(schema) == expected
