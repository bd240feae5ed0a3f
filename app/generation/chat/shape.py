"""This module rewrites a conversation into the shape that one chat template can write."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from app.generation.chat.call_formats import PLAIN
from app.generation.chat.call_formats.base import CallFormat
from app.generation.chat.call_formats.json_calls import as_json

Json = dict[str, Any]

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
_EXAMPLE: Json = {"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A shape says what a template needs. The defaults are those of one that knows no tools."""

    text_parts: bool = False
    """A message's content must be a list of parts, as vision models' templates have it."""
    system: Literal["anywhere", "first", "nowhere"] = "anywhere"
    """A system message that cannot stand where it is becomes part of the next user message."""
    alternates: bool = False
    """Two neighbouring messages must not have the same role."""

    form: CallFormat = PLAIN
    tools: Literal["given", "completed", "text"] = "text"
    """The template takes tools as given, or with every optional key, or is told in text."""
    calls: Literal["objects", "strings", "text"] = "text"
    """The template takes past calls with arguments of this type, or gets them as content."""
    null_content: bool = False
    """A message with calls and no text must have None as its content."""
    text_beside_calls: bool = True
    """If this is false, the template would drop the calls of a message that also has text."""
    short_ids: bool = False
    one_call: bool = False
    """Each call needs a message of its own, with its result next."""
    tool_role: bool = False
    """If this is false, results become a user message."""


def reshape(
    messages: Sequence[Json], tools: list[Json], shape: Shape
) -> tuple[list[Json], list[Json] | None]:
    """Return the messages and the tools to give to the template. The arguments are not changed."""
    turns = [dict(message) for message in messages]
    if shape.one_call:
        turns = list(_one_call_each(turns))
    for turn in turns:
        if turn.get("tool_calls"):
            _reshape_calls(turn, shape)
        if shape.short_ids and "tool_call_id" in turn:
            turn["tool_call_id"] = _short_id(turn["tool_call_id"])
    if not shape.tool_role:
        turns = list(_results_as_text(turns))
    if tools and shape.tools == "text":
        turns[0]["content"] = f"{_describe(tools, shape.form)}\n\n{turns[0]['content'] or ''}"
        tools = []
    if shape.tools == "completed":
        tools = [tool | {"function": _completed(tool["function"])} for tool in tools]
    if shape.system != "anywhere":
        turns = _move_system(turns, keep_first=shape.system == "first")
    if shape.alternates:
        turns = _join_neighbours(turns)
    if shape.text_parts:
        for turn in turns:
            turn["content"] = [{"type": "text", "text": turn["content"] or ""}]
    return turns, tools or None


def _one_call_each(turns: list[Json]) -> Iterator[Json]:
    """Split each message with several calls, and put each call's result after it."""
    runs = [list(run) for _, run in groupby(turns, lambda turn: turn["role"] == "tool")]
    for run, results in zip(runs, [*runs[1:], []], strict=True):
        for turn in run:
            calls = turn.get("tool_calls", ())
            if len(calls) < 2:
                yield turn
                continue
            own = results if turn is run[-1] else []
            order = {call["id"]: place for place, call in enumerate(calls)}
            own.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
            for place, call in enumerate(calls):
                first = turn if place == 0 else {"role": "assistant", "content": ""}
                yield first | {"tool_calls": [call]}
                yield from own[place : place + 1]
            del own[: len(calls)]


def _reshape_calls(turn: Json, shape: Shape) -> None:
    calls = [_reshape_call(call, shape) for call in turn.pop("tool_calls")]
    if shape.calls == "text" or (turn["content"] and not shape.text_beside_calls):
        written = shape.form.write([call["function"] for call in calls])
        turn["content"] = "\n".join(filter(None, [turn["content"], written]))
        return
    if shape.calls == "strings":
        for function in (call["function"] for call in calls):
            if not isinstance(function["arguments"], str):
                function["arguments"] = as_json(function["arguments"])
    turn["tool_calls"] = calls
    if shape.null_content:
        turn["content"] = turn["content"] or None


def _reshape_call(call: Json, shape: Shape) -> Json:
    function = dict(call["function"])
    if not shape.form.takes_json and not isinstance(function["arguments"], dict):
        # Another server may have returned arguments that are no JSON object.
        function["arguments"] = {"arguments": function["arguments"]}
    call_id = _short_id(call["id"]) if shape.short_ids else call["id"]
    return call | {"id": call_id, "function": function}


def _short_id(call_id: object) -> str:
    """Return an id of nine letters and digits, which is all that Mistral's templates take."""
    text = str(call_id)
    if len(text) == 9 and text.isalnum():
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:9]


def _results_as_text(turns: list[Json]) -> Iterator[Json]:
    for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = "\n".join(f"Tool result: {turn['content']}" for turn in run)
            yield {"role": "user", "content": results}
        else:
            yield from run


def _describe(tools: list[Json], form: CallFormat) -> str:
    listing = "\n".join(as_json(tool["function"]) for tool in tools)
    usage = '{"name": <its name>, "arguments": <a JSON object>}'
    if form is not PLAIN:
        usage = form.write([_EXAMPLE])
    return f"You have these tools:\n{listing}\nTo call one, answer with {usage}."


def _completed(function: Json) -> Json:
    parameters = _NO_PARAMETERS | function.get("parameters", {})
    return function | {"description": function.get("description", ""), "parameters": parameters}


def _move_system(turns: list[Json], *, keep_first: bool) -> list[Json]:
    """Join consecutive system messages, and make each part of the user's next message."""
    moved: list[Json] = []
    pending = ""
    for are_system, group in groupby(turns, lambda turn: turn["role"] == "system"):
        run = list(group)
        if are_system and keep_first and not moved:
            moved.append(_joined(run))
        elif are_system:
            pending = _joined(run)["content"]
        else:
            if pending and run[0]["role"] == "user":
                run[0]["content"] = f"{pending}\n\n{run[0]['content']}"
            elif pending:
                run.insert(0, {"role": "user", "content": pending})
            moved += run
            pending = ""
    return [*moved, {"role": "user", "content": pending}] if pending else moved


def _join_neighbours(turns: list[Json]) -> list[Json]:
    def kind(turn: Json) -> object:
        # Calls and results have keys of their own, which joining would lose.
        return id(turn) if turn["role"] == "tool" or "tool_calls" in turn else turn["role"]

    return [_joined(list(run)) for _, run in groupby(turns, kind)]


def _joined(turns: list[Json]) -> Json:
    if len(turns) == 1:
        return turns[0]
    return turns[0] | {"content": "\n\n".join(turn["content"] for turn in turns)}
