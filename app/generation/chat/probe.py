"""This module finds a chat template's shape, by rendering short conversations with it.

Each holds marks, and a shape works if the prompt shows them all.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Literal

from app.generation.chat.call_formats import HERMES, LLAMA3, PLAIN, TRAINED
from app.generation.chat.call_formats.base import CallFormat
from app.generation.chat.call_formats.cursor import Cursor
from app.generation.chat.shape import Json, Shape
from app.generation.chat.tools import Tool

Render = Callable[[Sequence[Json], list[Json], Shape], Awaitable[str | None]]
"""This renders messages and tools in a shape. It returns None if the template refuses them."""

_NAME, _VALUE, _RESULT = "probe_tool", "probe value", "probe result"
_PARAMETERS: Json = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL: Json = {
    "type": "function",
    "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS},
}
_BARE_TOOL: Json = {"type": "function", "function": {"name": _NAME}}
_USER: Json = {"role": "user", "content": "probe question"}
_SYSTEM: Json = {"role": "system", "content": "probe rule"}
_LATER_SYSTEM: Json = {"role": "system", "content": "probe addition"}
_ANSWER: Json = {"role": "assistant", "content": "probe answer"}
_NEAR_CHARS = 512
_ARGUMENT_TYPES: tuple[Literal["objects", "strings"], ...] = ("objects", "strings")


async def probe_text(render: Render) -> Shape:
    """Return the shape for a conversation without tools.

    It changes only what the template would refuse, or what would lose the user's text.
    """
    for shape in (Shape(), Shape(text_parts=True)):
        if _shows(await render([_USER], [], shape), _USER["content"]):
            break
    else:
        # The request's own messages will show what the template objects to.
        return Shape()
    if await render([_USER, _USER], [], shape) is None:
        shape = replace(shape, alternates=True)
    if await render([_SYSTEM, _USER], [], shape) is None:
        return replace(shape, system="nowhere")
    several = [_SYSTEM, _LATER_SYSTEM, _USER, _ANSWER, _LATER_SYSTEM, _USER]
    if await render(several, [], shape) is None:
        return replace(shape, system="first")
    return shape


async def probe_tools(render: Render, shape: Shape, template: str) -> Shape:
    """Return `probe_text`'s shape, with how the template takes tools, calls and results.

    Its `form` is PLAIN if the template shows none that models are known to be trained on.
    """
    # Tools that are described in text must not be dropped with the first system message.
    if not _shows(await render([_SYSTEM, _USER], [], shape), _SYSTEM["content"]):
        shape = replace(shape, system="nowhere")
    elif not _shows(await render([_SYSTEM, _LATER_SYSTEM, _USER], [], shape), _SYSTEM["content"]):
        shape = replace(shape, system="first")
    if _shows(await render([_USER], [_TOOL], given := replace(shape, tools="given")), _NAME):
        takes_bare = _shows(await render([_USER], [_BARE_TOOL], given), _NAME)
        shape = given if takes_bare else replace(shape, tools="completed")

    found = await _find_calls(render, shape) if "tool_calls" in template else None
    if found is None:
        with_role = replace(shape, tool_role=True)
        keeps_results = _shows(await render(_history(), [_TOOL], with_role), _VALUE, _RESULT)
        return replace(shape, form=_form_in_text(template), tool_role=keeps_results)
    shape = found if found.form is not PLAIN else replace(found, form=_form_in_text(template))

    async def writes(history: list[Json], *marks: str) -> bool:
        return _shows(await render(history, [_TOOL], shape), _VALUE, _RESULT, *marks)

    return replace(
        shape,
        short_ids=not await writes(_history(id_prefix="call_with_a_long_id_")),
        one_call=not await writes(_history(calls=2), f"{_VALUE} 1", f"{_RESULT} 1"),
        text_beside_calls=await writes(_history(text=_ANSWER["content"])),
    )


async def _find_calls(render: Render, shape: Shape) -> Shape | None:
    """Return the plainest shape that shows a call and its result, in a known format if any does."""
    fallback = None
    for tool_role, null_content, calls in product((True, False), (False, True), _ARGUMENT_TYPES):
        tried = replace(shape, calls=calls, null_content=null_content, tool_role=tool_role)
        prompt = await render(_history(), [_TOOL], tried)
        if prompt is None or not _shows(prompt, _VALUE, _RESULT):
            continue
        if form := next((form for form in TRAINED if _is_written_in(form, prompt)), None):
            return replace(tried, form=form)
        fallback = fallback or tried
    return fallback


def _history(calls: int = 1, text: str = "", id_prefix: str = "probeid0") -> list[Json]:
    made, results = [], []
    for number in range(calls):
        call_id = f"{id_prefix}{number}"
        function = {"name": _NAME, "arguments": {"key": f"{_VALUE} {number}"}}
        made.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "content": f"{_RESULT} {number}"})
    return [_USER, {"role": "assistant", "content": text, "tool_calls": made}, *results]


def _shows(prompt: str | None, *marks: str) -> bool:
    return prompt is not None and all(mark in prompt for mark in marks)


def _is_written_in(form: CallFormat, prompt: str) -> bool:
    """Return whether the format's own reader gets the probe's call back from the prompt."""
    value_at = prompt.index(_VALUE)
    before = prompt[max(0, value_at - _NEAR_CHARS) : value_at]
    after = prompt[value_at : value_at + _NEAR_CHARS]
    if form.bare:
        start = before.rfind(form.bare, 0, before.rfind(_NAME))
    else:
        start = before.rfind(form.opening)
    # Llama 3's key is all that tells its calls from JSON inside tags that are not known here.
    if start < 0 or (form is LLAMA3 and '"parameters"' not in before[start:]):
        return False
    cursor = Cursor(before + after, start)
    cursor.take(form.opening)
    with suppress(ValueError, RecursionError):
        calls = form.read_body(cursor, {_NAME: Tool(_NAME, _PARAMETERS, strict=False)})
        found = [(call.name, json.loads(call.arguments)) for call in calls]
        return found == [(_NAME, {"key": f"{_VALUE} 0"})]
    return False


def _form_in_text(template: str) -> CallFormat:
    """Return the format that a template asks for in words, where it writes no call in one."""
    # Other formats have Hermes's tags too, with XML between them.
    if HERMES.opening in template and not ("<function=" in template or "<arg_key>" in template):
        return HERMES
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return LLAMA3
    return PLAIN
