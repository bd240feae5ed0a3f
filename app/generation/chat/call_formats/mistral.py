"""These are Mistral's formats. The server makes its own call ids, so a model's are dropped."""

import re
from collections.abc import Mapping, Sequence

from app.generation.chat.call_formats.base import CallFormat, Function
from app.generation.chat.call_formats.cursor import Cursor
from app.generation.chat.call_formats.json_calls import (
    arguments_rule,
    as_json,
    as_written,
    call_rule,
    read_call,
)
from app.generation.chat.lark import Lark, literal
from app.generation.chat.tools import Call, Tool

_WORD = re.compile(r"[^\s\[]+")
_CALL_ID = "/[A-Za-z0-9]{9}/"


class MistralList(CallFormat):
    """Mistral 7B and NeMo write `[TOOL_CALLS][{"name": "f", "arguments": {}}]`."""

    opening = "[TOOL_CALLS]"
    one_block = True

    def write_body(self, calls: Sequence[Function]) -> str:
        return as_json([{"name": call["name"], "arguments": call["arguments"]} for call in calls])

    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        cursor.expect("[")
        calls = [read_call(cursor)]
        while cursor.take(","):
            calls.append(read_call(cursor))
        cursor.expect("]")
        return calls

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        call = call_rule(lark, tools, "arguments", tail=rf'(", \"id\": \"" {_CALL_ID} "\"")?')
        more = f'(", " {call})*' if parallel else ""
        return f'" "? "[" {call} {more} "]"'


class Mistral(CallFormat):
    """Later models write `[TOOL_CALLS]f[ARGS]{}`, some with `[CALL_ID]` and an id before that."""

    opening = "[TOOL_CALLS]"
    inner_tags = ("[ARGS]", "[CALL_ID]")

    def write_body(self, calls: Sequence[Function]) -> str:
        (call,) = calls
        return f"{call['name']}[ARGS]{as_json(call['arguments'])}"

    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        name = cursor.match(_WORD)
        if cursor.take("[CALL_ID]"):
            cursor.match(_WORD)
        cursor.expect("[ARGS]")
        return [as_written(name, *cursor.json())]

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        middle = lark.rule(f"({lark.tag('[CALL_ID]')} {_CALL_ID})? {lark.tag('[ARGS]')}")
        return lark.either(
            f"{literal(tool.name)} {middle} {arguments_rule(lark, tool)}" for tool in tools
        )
