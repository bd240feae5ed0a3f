"""In these formats each argument stands between tags, and a string has no quotes.

Only the tool's schema can say whether `42` there is a number or a string.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from app.generation.chat.call_formats import schema_walk
from app.generation.chat.call_formats.base import CallFormat, Function
from app.generation.chat.call_formats.cursor import Cursor
from app.generation.chat.call_formats.json_calls import as_json
from app.generation.chat.call_formats.literals import read_value
from app.generation.chat.lark import Lark, literal
from app.generation.chat.tools import Call, Tool

_NAME = re.compile(r"[^\s<>]+")
_ANY_KEY = "/[A-Za-z0-9_.-]+/"
_JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    bool: {"boolean"},
    type(None): {"null"},
    list: {"array"},
    dict: {"object"},
}


class _Xml(CallFormat):
    opening = "<tool_call>"
    closing = "</tool_call>"
    trailer = "\n"
    takes_json = False

    @abstractmethod
    def argument_rule(self, lark: Lark, key: str, schema: Any, tool: Tool) -> str:
        """Return the rule for one argument. `key` is the rule for its name."""

    def arguments_rule(self, lark: Lark, tool: Tool) -> str:
        listed = schema_walk.arguments_of(tool)
        if listed is None:
            return f"{lark.rule(self.argument_rule(lark, _ANY_KEY, {}, tool))}*"
        parts = [
            (lark.rule(self.argument_rule(lark, literal(name), schema, tool)), required)
            for name, schema, required in listed
        ]
        return schema_walk.sequence_rule(lark, parts, "")


class QwenXml(_Xml):
    """Qwen3.5, Qwen3-Coder and Nemotron write `<function=f><parameter=key>value</parameter>`."""

    def write_body(self, calls: Sequence[Function]) -> str:
        (call,) = calls
        arguments = "".join(
            f"<parameter={key}>\n{_write_value(value)}\n</parameter>\n"
            for key, value in call["arguments"].items()
        )
        return f"\n<function={call['name']}>\n{arguments}</function>\n"

    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        cursor.expect("<function=")
        name, arguments = cursor.until(">").strip(), {}
        while not cursor.take("</function>"):
            cursor.expect("<parameter=")
            key = cursor.until(">")
            arguments[key] = _read_argument(cursor, tools.get(name), key, "\n", "</parameter>")
        return [Call.of(name, arguments)]

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        named = lark.either(
            rf'{literal(tool.name)} ">\n" {self.arguments_rule(lark, tool)}' for tool in tools
        )
        return rf'"\n<function=" {named} "</function>\n"'

    def argument_rule(self, lark: Lark, key: str, schema: Any, tool: Tool) -> str:
        value = _value_then(lark, schema, tool, "\n", "</parameter>")
        return rf'"<parameter=" {key} ">\n" {value} "\n"'


class Glm(_Xml):
    """GLM writes the name, then `<arg_key>key</arg_key><arg_value>value</arg_value>`."""

    inner_tags = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def write_body(self, calls: Sequence[Function]) -> str:
        (call,) = calls
        return str(call["name"]) + "".join(
            f"<arg_key>{key}</arg_key><arg_value>{_write_value(value)}</arg_value>"
            for key, value in call["arguments"].items()
        )

    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        name, arguments = cursor.match(_NAME), {}
        while cursor.take("<arg_key>"):
            key = cursor.until("</arg_key>")
            cursor.expect("<arg_value>")
            arguments[key] = _read_argument(cursor, tools.get(name), key, "", "</arg_value>")
        # Without the closing tag, nothing would show that the arguments are complete.
        if not cursor.sees(self.closing):
            raise ValueError("The call does not end")
        return [Call.of(name, arguments)]

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return lark.either(
            rf'{literal(tool.name)} "\n"? {self.arguments_rule(lark, tool)}' for tool in tools
        )

    def argument_rule(self, lark: Lark, key: str, schema: Any, tool: Tool) -> str:
        named = f"{lark.tag('<arg_key>')} {key} {lark.tag('</arg_key>')}"
        value = _value_then(lark, schema, tool, "", "</arg_value>")
        return rf'{named} "\n"? {lark.tag("<arg_value>")} {value} "\n"?'


def _write_value(value: object) -> str:
    return value if isinstance(value, str) else as_json(value)


def _value_then(lark: Lark, schema: Any, tool: Tool, margin: str, tag: str) -> str:
    """Return the rule for a value, the margin after it, and its closing tag."""
    choices = schema_walk.alternatives(schema, tool.schema)
    if _takes_any_text(choices):
        return lark.text_then(tag)
    spellings = []
    for choice in choices:
        if words := schema_walk.words(choice):
            spellings += [literal(word) or '""' for word in words]
            continue
        spellings.append(schema_walk.json_rule(lark, choice, tool))
        # Some templates write past values with Python's `str`.
        if schema_walk.is_any(choice, "boolean"):
            spellings += ['"True"', '"False"']
    return f"{lark.either(spellings)} {literal(margin)} {lark.tag(tag)}"


def _read_argument(cursor: Cursor, tool: Tool | None, key: str, margin: str, tag: str) -> Any:
    """Read a value and its closing tag.

    Whitespace beyond one margin is the value's own, such as the indentation of a line of code.
    """
    root = tool.schema if tool else {}
    properties = root.get("properties")
    schema = properties.get(key, {}) if isinstance(properties, dict) else {}
    choices = schema_walk.alternatives(schema, root)
    start = cursor.at
    if not _takes_any_text(choices):
        # A string inside JSON may hold the tag, so the tag is looked for after the JSON.
        with suppress(ValueError):
            cursor.json()
        if not cursor.sees(tag):
            cursor.at = start
    text = cursor.text[start : cursor.at] + cursor.until(tag)
    return _cast(text.removeprefix(margin).removesuffix(margin), choices)


def _takes_any_text(choices: list[schema_walk.Schema]) -> bool:
    return any(schema_walk.is_any(choice, "string") for choice in choices)


def _cast(text: str, choices: list[schema_walk.Schema]) -> Any:
    """Return the value that the text spells if the schema allows its type, and else the text."""
    if any(text in schema_walk.words(choice) for choice in choices):
        return text
    cursor = Cursor(text)
    try:
        value = read_value(cursor)
    except ValueError:
        return text
    if not cursor.at_end:
        return text
    if isinstance(value, str):
        # A grammar asks for quotes only around a string that has a pattern or another limit.
        return text if _takes_any_text(choices) else value
    for choice in choices:
        allowed = choice.get("type", "string" if schema_walk.words(choice) else None)
        names = allowed if isinstance(allowed, list) else [allowed]
        if allowed is None or any(name in names for name in _JSON_TYPES[type(value)]):
            return value
    return text
