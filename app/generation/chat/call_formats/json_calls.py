"""In these formats a call is a JSON object with the tool's name and its arguments."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from app.generation.chat.call_formats.base import CallFormat, Function
from app.generation.chat.call_formats.cursor import Cursor
from app.generation.chat.lark import Lark, literal
from app.generation.chat.tools import Call, Tool
from app.generation.json_schema import schema_text


class Plain(CallFormat):
    """A model without a format of its own is taught this one, and held to it by a grammar."""

    bare = "{"
    separator = "\n"
    arguments_key = "arguments"

    def write_body(self, calls: Sequence[Function]) -> str:
        (call,) = calls
        return as_json({"name": call["name"], self.arguments_key: call["arguments"]})

    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        return [read_call(cursor)]

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return call_rule(lark, tools, self.arguments_key)


class Llama3(Plain):
    """Llama 3 may leave its opening tag out, and its template refuses two calls in one message."""

    opening = "<|python_tag|>"
    separator = "; "
    arguments_key = "parameters"

    def after_opening(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return super().after_opening(lark, tools, parallel=False)


class Hermes(Plain):
    """Qwen 2.5 and Qwen 3 write this format too."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    bare = ""

    def write_body(self, calls: Sequence[Function]) -> str:
        return f"\n{super().write_body(calls)}\n"

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return rf'"\n" {super().body_rule(lark, tools, parallel=parallel)} "\n"'


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_call(cursor: Cursor) -> Call:
    """Read an object that has `name`, and `arguments` or `parameters`, in any order."""
    call, text = cursor.json()
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("The object has no name")
    key = "arguments" if "arguments" in call else "parameters"
    arguments = call.get(key, {})
    if isinstance(arguments, str):
        # Some models quote the arguments, as OpenAI's responses do.
        return Call.of(call["name"], json.loads(arguments, strict=False))
    with suppress(msgspec.DecodeError, KeyError):
        text = bytes(msgspec.json.decode(text, type=dict[str, msgspec.Raw])[key]).decode()
        return as_written(call["name"], arguments, text)
    return Call.of(call["name"], arguments)


def as_written(name: str, arguments: object, text: str) -> Call:
    """Keep the model's own text if it is valid JSON, so that no number is rounded."""
    with suppress(msgspec.DecodeError):
        msgspec.json.decode(text, type=dict[str, Any])
        return Call(name, text)
    return Call.of(name, arguments)


def arguments_rule(lark: Lark, tool: Tool) -> str:
    # Each schema is a grammar of its own, so that its references still start from its root.
    return lark.rule(f"%json {schema_text(tool.schema, lenient=not tool.strict)}")


def call_rule(lark: Lark, tools: Sequence[Tool], arguments_key: str, tail: str = "") -> str:
    # llguidance's lexer is greedy, and a JSON answer can begin like a call. So the call's literals
    # are split where JSON's tokens are.
    key = literal(f'"{arguments_key}"')
    named = lark.either(
        f'{literal(json.dumps(tool.name))} ", " {key} ": " {arguments_rule(lark, tool)}'
        for tool in tools
    )
    return lark.rule(rf'"{{" "\"name\"" ": " {named} {tail} "}}"')
