"""This module defines the `tools` and the `tool_choice` of /v1/responses."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from app.api import limits
from app.api.schemas.base import Items, Json, Wire, expecting
from app.api.schemas.structured_outputs import check_schema_size
from app.api.schemas.unions import by_type, text_or

_HOSTED = (
    "This server runs no tools itself. Remove it, or offer your own as a `function` or `custom` "
    'tool. In Codex, set `web_search = "disabled"`.'
)

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class ClientTool(Wire):
    """The client runs this tool when the model calls it."""

    # The first two matter only to hosted tools, and the last describes what the client sends back.
    inert = frozenset({"allowed_callers", "defer_loading", "output_schema"})
    refused: ClassVar[Mapping[str, str]] = {"async": "A reply ends with its calls; remove it."}
    harmless: ClassVar[Mapping[str, object]] = {"async": False}

    name: ToolName
    description: str | None = None


class FunctionTool(ClientTool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool = False


class FreeText(Wire):
    type: Literal["text"] = "text"


class InputGrammar(Wire):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(ClientTool):
    """This tool takes one text instead of JSON arguments."""

    type: Literal["custom"]
    format: Annotated[
        FreeText | InputGrammar,
        by_type({"text": FreeText, "grammar": InputGrammar}, "Use `text` or `grammar`."),
    ] = FreeText()


_CLIENT_TOOLS: dict[str, type[Wire]] = {"function": FunctionTool, "custom": CustomTool}


class ToolNamespace(Wire):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        Items[Annotated[FunctionTool | CustomTool, by_type(_CLIENT_TOOLS, _HOSTED)]],
        Field(max_length=limits.TOOLS),
    ]


AnyTool = FunctionTool | CustomTool | ToolNamespace


def full_name(namespace: str, name: str) -> str:
    """Return the name that the model knows a tool by. Chat templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def flattened(tools: Sequence[AnyTool]) -> Iterator[tuple[str, FunctionTool | CustomTool]]:
    """Yield each tool that can be called, after the name of its namespace, which may be empty."""
    for tool in tools:
        if isinstance(tool, ToolNamespace):
            yield from ((tool.name, member) for member in tool.tools)
        else:
            yield "", tool


def _check_tools(tools: list[AnyTool]) -> list[AnyTool]:
    names = [full_name(namespace, tool.name) for namespace, tool in flattened(tools)]
    if len(names) > limits.TOOLS:
        raise ValueError(f"There are over {limits.TOOLS} tools, with those in namespaces")
    if len(set(names)) < len(names):
        raise ValueError("Two tools have the same name")
    check_schema_size([tool.model_dump() for tool in tools])
    return tools


Tools = Annotated[
    Items[Annotated[AnyTool, by_type(_CLIENT_TOOLS | {"namespace": ToolNamespace}, _HOSTED)]],
    Field(max_length=limits.TOOLS),
    AfterValidator(_check_tools),
]


class NamedTool(Wire):
    # Some clients repeat a tool's whole definition here.
    inert = frozenset({"description", "parameters", "strict", "format"})

    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


_NAMED_TOOLS: dict[str, type[Wire]] = {"function": NamedTool, "custom": NamedTool}


class ToolSubset(Wire):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        Items[Annotated[NamedTool, by_type(_NAMED_TOOLS, _HOSTED)]],
        Field(min_length=1, max_length=limits.TOOLS),
    ]


_ChosenTools = Annotated[
    NamedTool | ToolSubset, by_type(_NAMED_TOOLS | {"allowed_tools": ToolSubset}, _HOSTED)
]
ToolChoiceField = Annotated[
    Literal["none", "auto", "required"] | NamedTool | ToolSubset,
    expecting('"none", "auto", "required", a named tool or allowed tools'),
    text_or(_ChosenTools),
]
