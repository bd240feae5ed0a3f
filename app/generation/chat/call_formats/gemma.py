"""Gemma 4 writes `<|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>`."""

import json
import re
from collections.abc import Mapping, Sequence

from app.generation.chat.call_formats.base import CallFormat, Function
from app.generation.chat.call_formats.cursor import Cursor
from app.generation.chat.call_formats.literal_rules import LiteralRules
from app.generation.chat.call_formats.literals import GEMMA_QUOTE, read_members
from app.generation.chat.lark import Lark, literal
from app.generation.chat.tools import Call, Tool

_BARE_KEY = re.compile(r"[\w$@.-]+")


class Gemma4(CallFormat):
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    inner_tags = (GEMMA_QUOTE,)
    takes_json = False

    def write_body(self, calls: Sequence[Function]) -> str:
        (call,) = calls
        return f"call:{call['name']}{_spell(call['arguments'])}"

    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        cursor.expect("call:")
        name = cursor.until("{").strip()
        return [Call.of(name, read_members(cursor, ":", "}"))]

    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return lark.either(
            f'{literal(f"call:{tool.name}{{")} {_Rules(lark, tool).arguments()} "}}"'
            for tool in tools
        )


class _Rules(LiteralRules):
    comma = ","
    # The template sorts a call's keys, so that is the order which the model has learnt.
    sorts_keys = True

    def any_string(self) -> str:
        return f"{self.lark.tag(GEMMA_QUOTE)} {self.lark.text_then(GEMMA_QUOTE)}"

    def string(self, text: str) -> str:
        quote = self.lark.tag(GEMMA_QUOTE)
        return f"{quote} {literal(text)} {quote}"

    def key(self, name: str | None, *, argument: bool) -> str:
        if name is None:
            return "/[A-Za-z0-9_.-]+:/"
        return literal(f"{name}:") if _BARE_KEY.fullmatch(name) else f'{self.string(name)} ":"'


def _spell(value: object) -> str:
    if isinstance(value, str):
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spell(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)
