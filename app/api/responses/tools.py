"""This module offers a request's tools to the model as the plain functions that chat has."""

from collections.abc import Sequence
from typing import Literal

from app.api.json_input import parse_json
from app.api.schemas.base import Json
from app.api.schemas.chat import AllowedTools, AllowedToolsChoice, Function, ToolDefinition
from app.api.schemas.response_tools import (
    AnyTool,
    CustomTool,
    FunctionTool,
    InputGrammar,
    NamedTool,
    ToolChoiceField,
    ToolNamespace,
    ToolSubset,
    flattened,
    full_name,
)
from app.errors import ApiError

CUSTOM_ARGUMENT = "input"
"""The model sees a custom tool as a function with this one argument, a string."""


def definitions(tools: Sequence[AnyTool]) -> list[ToolDefinition]:
    """Return one function for each tool. A namespace is described in its first one."""
    introductions = {
        tool.name: f"Tools whose names start with {full_name(tool.name, '')}: {tool.description}"
        for tool in tools
        if isinstance(tool, ToolNamespace) and tool.description
    }
    found = []
    for namespace, tool in flattened(tools):
        function = _function(tool) if isinstance(tool, FunctionTool) else _custom_function(tool)
        function["name"] = full_name(namespace, tool.name)
        if introduction := introductions.pop(namespace, None):
            function["description"] = f"{introduction}\n\n{function.get('description', '')}".strip()
        found.append(_definition(function))
    return found


def chat_tool_choice(
    choice: ToolChoiceField,
) -> Literal["none", "auto", "required"] | ToolDefinition | AllowedToolsChoice:
    if isinstance(choice, NamedTool):
        return _definition({"name": full_name(choice.namespace or "", choice.name)})
    if isinstance(choice, ToolSubset):
        names = [full_name(tool.namespace or "", tool.name) for tool in choice.tools]
        allowed = AllowedTools(mode=choice.mode, tools=[_definition({"name": n}) for n in names])
        return AllowedToolsChoice(type="allowed_tools", allowed_tools=allowed)
    return choice


def custom_input(arguments: str) -> str:
    """Return the text in a custom tool's arguments, or all of them if they hold no single text."""
    try:
        parsed = parse_json(arguments.encode())
    except ApiError:
        return arguments
    if not isinstance(parsed, dict):
        return arguments
    # Without a grammar, a model may give the one argument another name.
    text = next(iter(parsed.values())) if len(parsed) == 1 else parsed.get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else arguments


def _definition(function: Json) -> ToolDefinition:
    # The fields are valid already, but a name with its namespace may be longer than chat allows.
    return ToolDefinition(type="function", function=Function.model_construct(**function))


def _function(tool: FunctionTool) -> Json:
    return tool.model_dump(exclude={"type"}, exclude_unset=True)


def _custom_function(tool: CustomTool) -> Json:
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    function: Json = {
        "description": tool.description or "",
        "parameters": {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: text},
            "required": [CUSTOM_ARGUMENT],
        },
    }
    if isinstance(grammar := tool.format, InputGrammar):
        if grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
            function["strict"] = True
        else:
            # The model writes the text as a JSON string, whose escapes the grammar does not know.
            # So it can only be shown, and the response says that the format was free text.
            text["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
    return function
