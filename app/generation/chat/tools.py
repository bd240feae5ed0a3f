"""This module knows how models write tool calls, and builds the grammar that enforces them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from app.generation.json_schema import schema_text
from app.generation.plain_schema import PLAIN_CHARS, is_plain_schema
from engines.forced_text import forces_only_short_texts
from engines.protocol import Grammar

_MORE_KEYS = frozenset(
    {
        "additionalProperties",
        "patternProperties",
        "minProperties",
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
    }
)
"""With these keywords, an object's schema can ask for keys beyond its `properties`."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None
    strict: bool


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., arguments_key: {...}}`, bare or between two tags."""

    arguments_key: str
    opening: str = ""
    closing: str = ""
    """Only calls between tags may follow other text."""
    parallel: bool = True


HERMES = CallFormat("arguments", "<tool_call>", "</tool_call>")
# Llama 3 may leave its opening out, and its template refuses two calls in one message.
LLAMA3 = CallFormat("parameters", "<|python_tag|>", parallel=False)
PLAIN = CallFormat("arguments")
"""Every other model gets this format, which it writes only when a grammar forces it."""


def call_format(template: str) -> CallFormat:
    """Return the format of tool calls that this chat template's text uses."""
    # Qwen3-Coder and GLM have Hermes's tags, with XML between them.
    if HERMES.opening in template and not ("<function=" in template or "<arg_key>" in template):
        return HERMES
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return LLAMA3
    return PLAIN


def call_grammar(
    form: CallFormat,
    tools: Sequence[Tool],
    added_tokens: Mapping[str, int],
    *,
    parallel: bool,
    optional: bool,
    answer_schema: Mapping[str, Any] | None = None,
    end_token: int | None = None,
) -> Grammar:
    """Return a grammar for calls to these tools. If `optional`, it also allows an answer.

    The answer is any text, or JSON that matches `answer_schema`. `end_token` may end the reply, as
    the model's own end tokens always can.
    """

    def tag(text: str) -> str:
        # A grammar's strings do not match added tokens.
        return f"<[{added_tokens[text]}]>" if text in added_tokens else _literal(text)

    # Each schema is a grammar of its own, so that its references still start from its root.
    schemas = [_arguments_schema(tool) for tool in tools]
    rules = {f"arguments_{i}": f"%json {schema}" for i, schema in enumerate(schemas)}
    # llguidance's lexer is greedy, and a JSON answer can begin like a call. So the call's literals
    # are split where JSON's tokens are.
    key = _literal(f'"{form.arguments_key}"')
    names = [_literal(json.dumps(tool.name)) for tool in tools]
    named = " | ".join(f'{name} ", " {key} ": " arguments_{i}' for i, name in enumerate(names))
    rules["object"] = rf'"{{" "\"name\"" ": " ({named}) "}}"'
    if form.closing:
        opening, rest = tag(form.opening), rf'"\n" object "\n" {tag(form.closing)}'
    elif form.opening in added_tokens:
        opening, rest = f"{tag(form.opening)}?", "object"
    else:
        opening, rest = "", "object"
    rules["call"] = rest
    if parallel and form.parallel:
        rules["call"] += rf' ("\n" {opening} {rest})*'

    starts = [f"{opening} call"]
    if optional and answer_schema is not None:
        schemas.append(schema_text(answer_schema))
        starts.append(f"%json {schemas[-1]}")
    elif optional and not form.closing:
        starts.append(r"/\s*[^{\s](?s:.*)/")
    elif optional and form.opening in added_tokens:
        rules["TEXT"] = f"/(?s:.*)/ & ~/(?s:.*){form.opening}(?s:.*)/"
        starts = [f"TEXT ({opening} call)?"]
    elif optional:
        rules["preamble[lazy]"] = f"/(?s:.*)/ {opening}"
        starts = ["preamble call", "/(?s:.*)/"]
    end = "" if end_token is None else f" <[{end_token}]>?"
    rules = {"start": f"reply{end}", "reply": " | ".join(starts), **rules}
    text = "".join(f"{name}: {rule}\n" for name, rule in rules.items())
    # The rules around the schemas force only a tag and a tool's name.
    forces_little = all(map(forces_only_short_texts, schemas))
    plain = len(text) <= PLAIN_CHARS and all(map(is_plain_schema, schemas))
    return Grammar("lark", text, forces_little, plain)


def _literal(text: str) -> str:
    return json.dumps(text)


def _arguments_schema(tool: Tool) -> str:
    schema: dict[str, Any] = {**(tool.parameters or {"properties": {}}), "type": "object"}
    # JSON Schema allows any further keys by default, but a function takes only those that it lists.
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list):
        complete = all(str(name) in listed for name in required)
        if complete and _MORE_KEYS.isdisjoint(schema):
            schema["additionalProperties"] = False
    return schema_text(schema, lenient=not tool.strict)
