"""This module builds the grammar that holds an answer to valid tool calls."""

from collections.abc import Mapping, Sequence

from app.generation.chat.call_formats.base import CallFormat
from app.generation.chat.lark import ANY_TEXT, Lark, escape, without
from app.generation.chat.thinking_grammar import unthinking_text
from app.generation.chat.thinking_tags import ThinkingTags
from app.generation.chat.tools import Tool
from app.generation.json_schema import schema_text
from app.generation.plain_schema import PLAIN_CHARS, is_plain_schema
from engines.forced_text import forces_only_short_texts
from engines.protocol import Grammar


def call_grammar(
    form: CallFormat,
    tools: Sequence[Tool],
    added_tokens: Mapping[str, int],
    *,
    parallel: bool,
    optional: bool,
    answer: Grammar | None = None,
    thinking: ThinkingTags | None = None,
    end_token: int | None = None,
) -> Grammar:
    """Return a grammar for calls to these tools. If `optional`, it also allows an answer.

    That answer matches `answer`, or is any text that does not open a thought. `end_token` may end
    the reply, as the model's own end tokens always can.
    """
    lark = Lark(added_tokens)
    calls = form.after_opening(lark, tools, parallel=parallel)
    if not form.bare:
        starts = [f"{lark.tag(form.opening)} {calls}"]
    elif lark.is_token(form.opening):
        starts = [f"{lark.tag(form.opening)}? {calls}"]
    else:
        starts = [calls]

    answer = answer if optional else None
    text = lark.terminal(unthinking_text(thinking) if thinking else ANY_TEXT)
    if answer:
        starts.append(lark.embed(answer))
    elif optional and form.bare:
        starts.append(lark.terminal(rf"{text} & /\s*[^{escape(form.bare)}\s](?s:.*)/"))
    elif optional:
        no_call = lark.terminal(f"{text} & {without(form.opening)}")
        starts = [f"{lark.text_then(form.opening, text)} {calls}", no_call]
    end = "" if end_token is None else f" <[{end_token}]>?"
    source = lark.text(lark.either(starts) + end)

    schemas = [schema_text(tool.schema) for tool in tools]
    if answer and answer.kind != "json_schema":
        return Grammar("lark", source)
    if answer:
        schemas.append(answer.text)
    # The rules around the schemas force only a tag and a tool's name.
    forces_little = all(map(forces_only_short_texts, schemas))
    plain = len(source) <= PLAIN_CHARS and all(map(is_plain_schema, schemas))
    return Grammar("lark", source, forces_little, plain and (not answer or answer.plain))
