"""This module builds the grammar that lets a model think first, for at most a budget of tokens."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from app.generation.chat.lark import ANY_TEXT, Lark, escape, literal, without
from app.generation.chat.thinking_tags import Start, ThinkingTags
from engines.forced_text import forces_only_short_texts
from engines.protocol import Grammar

_LINE_BREAKS = r"/\n{1,4}/?"


@dataclass(frozen=True)
class Vocabulary:
    added_tokens: Mapping[str, int]
    size: int
    end_tokens: Collection[int]
    """These end a reply, so they cannot come before its answer."""


def unthinking_text(tags: ThinkingTags) -> str:
    """Return the terminal for all texts that do not begin with a thought.

    llguidance's lexer is greedy, so a text that could hold the opening tag would swallow it.
    """
    return rf"{ANY_TEXT} & ~/\s*{escape(tags.full_opening)}(?s:.*)/"


def free_answer(tags: ThinkingTags) -> Grammar:
    lark = Lark({})
    return Grammar("lark", lark.text(lark.terminal(unthinking_text(tags))), True, True)


def after_thinking(
    answer: Grammar, tags: ThinkingTags, start: Start, budget: int | None, vocabulary: Vocabulary
) -> Grammar:
    """Return the grammar for a thought and then the answer, which the sandbox must have passed."""
    lark = Lark(vocabulary.added_tokens)
    answered = lark.embed(answer)
    if lark.is_token(tags.closing):
        thought = _thought_of_tokens(lark, tags, budget, vocabulary)
    else:
        thought = _thought_of_text(lark, tags, budget)
    reply = f"{thought} {_LINE_BREAKS} {answered}"
    if start == "possible":
        reply = f"{_opening(lark, tags)} {reply} | {answered}"
    forces_little = answer.forces_little or (
        answer.kind == "json_schema" and forces_only_short_texts(answer.text)
    )
    # The engine measures forced text byte by byte, and cannot follow rules that count tokens. So
    # an answer that might force a long text forces none. The output still obeys the grammar.
    options = "" if forces_little else '%llguidance {"no_forcing": true}\n'
    return Grammar("lark", options + lark.text(reply), forces_little=True, plain=True)


def _opening(lark: Lark, tags: ThinkingTags) -> str:
    # GLM writes a line break first.
    if lark.is_token(tags.opening):
        return rf'"\n"? {lark.tag(tags.opening)} {literal(tags.label)}'
    return rf"/\n?{escape(tags.full_opening)}/"


def _thought_of_tokens(
    lark: Lark, tags: ThinkingTags, budget: int | None, vocabulary: Vocabulary
) -> str:
    """Return the rule for any tokens, special ones too, and then the closing token."""
    ends = {*vocabulary.end_tokens, vocabulary.added_tokens[tags.closing]}
    stops = sorted(token for token in ends if token < vocabulary.size)
    gaps = zip([-1, *stops], [*stops, vocabulary.size], strict=True)
    ranges = ",".join(f"{low + 1}-{high - 1}" for low, high in gaps if high - low > 1)
    token = lark.rule(f"<[{ranges}]>")
    if budget == 0:
        return lark.tag(tags.closing)
    count = "*" if budget is None else f"{{0,{budget}}}"
    return f"{token}{count} {lark.tag(tags.closing)}"


def _thought_of_text(lark: Lark, tags: ThinkingTags, budget: int | None) -> str:
    """Return the rule for any text, and then a closing tag that takes several tokens."""
    if budget is None:
        return lark.text_then(tags.closing)
    if budget == 0:
        return literal(tags.closing)
    # The lexer reads on into the tag and stops only at its last character. So a thought that
    # the model ends has taken most of the tag, and one that the budget cuts needs all of it.
    text = f"{ANY_TEXT} & {without(tags.closing)}"
    cut = lark.rule(lark.terminal(text), f"max_tokens={budget}")
    nearly_closed = lark.terminal(f"{text} & /(?s:.*){escape(tags.closing[:-1])}/")
    ended = lark.rule(nearly_closed, f"max_tokens={budget}")
    return f"({cut} {literal(tags.closing)} | {ended} {literal(tags.closing[-1])})"
