"""Replies as each family of models writes them, with the content and the calls that they hold."""

from app.generation.chat import call_formats as formats
from app.generation.chat.tools import Tool

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = {
    "weather": Tool("weather", WEATHER, strict=True),
    "get-time": Tool("get-time", None, strict=True),
}
OSLO, TIME = ("weather", {"city": "Oslo", "days": 2}), ("get-time", {})

_ARGUMENTS = '{"city": "Oslo", "days": 2}'
_OSLO_JSON = f'{{"name": "weather", "arguments": {_ARGUMENTS}}}'
_TIME_JSON = '{"name": "get-time", "arguments": {}}'

TWO_CALLS = {
    formats.HERMES: (
        f"<tool_call>\n{_OSLO_JSON}\n</tool_call>\n<tool_call>\n{_TIME_JSON}\n</tool_call>"
    ),
    formats.QWEN_XML: (
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=get-time>\n</function>\n</tool_call>"
    ),
    formats.GLM: (
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>\n"
        "<tool_call>get-time</tool_call>"
    ),
    formats.GEMMA4: (
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:get-time{}<tool_call|>"
    ),
    formats.MISTRAL: f"[TOOL_CALLS]weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]get-time[ARGS]{{}}",
    formats.MISTRAL_LIST: f"[TOOL_CALLS][{_OSLO_JSON}, {_TIME_JSON}]",
    formats.PYTHONIC: '[weather(city="Oslo", days=2), get-time()]',
    formats.LFM2: '<|tool_call_start|>[weather(city="Oslo", days=2), get-time()]<|tool_call_end|>',
    formats.OLMO3: '<function_calls>weather(city="Oslo", days=2)\nget-time()</function_calls>',
    formats.LLAMA3: f"{_OSLO_JSON}; {_TIME_JSON}".replace('"arguments"', '"parameters"'),
    formats.PLAIN: f"{_OSLO_JSON}\n{_TIME_JSON}",
}
"""Each of these calls OSLO and then TIME."""


def name_of(value):
    return type(value).__name__ if value in TWO_CALLS else None
