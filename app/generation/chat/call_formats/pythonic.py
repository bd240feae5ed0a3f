"""In these formats calls look like Python's: `[f(city="Oslo"), g()]`."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from app.generation.chat.call_formats.base import CallFormat, Function
from app.generation.chat.call_formats.cursor import Cursor
from app.generation.chat.call_formats.json_calls import as_json
from app.generation.chat.call_formats.literal_rules import LiteralRules
from app.generation.chat.call_formats.literals import read_members
from app.generation.chat.lark import Lark, literal
from app.generation.chat.tools import Call, Tool

_NAME = re.compile(r"[\w.:/-]+")
_ESCAPE = r"""\\[\\'"nrt]|\\u[0-9a-cA-C][0-9a-fA-F]{3}"""
_ANY_STRING = rf"""/"([^"\\\n]|{_ESCAPE})*"|'([^'\\\n]|{_ESCAPE})*'/"""


class Pythonic(CallFormat):
    """Llama 3.2 and Llama 4 write a list of calls, with or without the tags."""

    opening = "<|python_start|>"
    bare = "["
    inner_tags: tuple[str, ...] = ("<|python_end|>",)
    one_block = True
    takes_json = False

    def write_body(self, calls: Sequence[Function]) -> str:
        return f"[{', '.join(map(_write_call, calls))}]"

    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        cursor.expect("[")
        calls = [_read_call(cursor)]
        while cursor.take(",") and not cursor.sees("]"):
            calls.append(_read_call(cursor))
        cursor.expect("]")
        cursor.take("<|python_end|>")
        return calls

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        end = f"{lark.tag('<|python_end|>')}?" if lark.is_token("<|python_end|>") else ""
        return f'"[" {_calls_rule(lark, tools, ", ", parallel=parallel)} "]" {end}'


class Lfm2(Pythonic):
    opening = "<|tool_call_start|>"
    closing = "<|tool_call_end|>"
    bare = ""
    inner_tags = ()


class Olmo3(CallFormat):
    """OLMo 3 writes one call a line, without a list."""

    opening = "<function_calls>"
    closing = "</function_calls>"
    one_block = True
    takes_json = False

    def write_body(self, calls: Sequence[Function]) -> str:
        return "\n".join(map(_write_call, calls))

    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        calls = [_read_call(cursor)]
        while not cursor.sees(self.closing):
            calls.append(_read_call(cursor))
        return calls

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return _calls_rule(lark, tools, "\n", parallel=parallel)


class _Rules(LiteralRules):
    comma = ", "
    scalars: ClassVar[Mapping[str, str]] = {"boolean": '"True" | "False"', "null": '"None"'}

    def any_string(self) -> str:
        return self.lark.terminal(_ANY_STRING)

    def string(self, text: str) -> str:
        return self.lark.either(map(literal, dict.fromkeys([as_json(text), repr(text)])))

    def key(self, name: str | None, *, argument: bool) -> str:
        if not argument:
            return f'{self.any_string() if name is None else self.string(name)} ": "'
        if name is None:
            return "/[A-Za-z_][A-Za-z0-9_]*=/"
        return literal(
            f"{name if _NAME.fullmatch(name) and ':' not in name else json.dumps(name)}="
        )


def _write_call(call: Function) -> str:
    arguments = ", ".join(f"{key}={as_json(value)}" for key, value in call["arguments"].items())
    return f"{call['name']}({arguments})"


def _read_call(cursor: Cursor) -> Call:
    name = cursor.match(_NAME)
    cursor.expect("(")
    return Call.of(name, read_members(cursor, "=", ")"))


def _calls_rule(lark: Lark, tools: Sequence[Tool], separator: str, *, parallel: bool) -> str:
    call = lark.either(
        f'{literal(f"{tool.name}(")} {_Rules(lark, tool).arguments()} ")"' for tool in tools
    )
    return f"{call} ({literal(separator)} {call})*" if parallel else call
