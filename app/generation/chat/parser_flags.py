"""This module checks and applies the flags that say how a model's replies are read."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from app.generation.chat import call_formats, thinking_tags
from app.generation.chat.call_formats import PLAIN
from app.generation.chat.shape import Shape
from engines.protocol import StartupError


def check_parsers(reasoning_parser: str | None, tool_call_parser: str) -> None:
    _check("--reasoning-parser", reasoning_parser or "auto", thinking_tags.BY_NAME)
    _check("--tool-call-parser", tool_call_parser, call_formats.BY_NAME)


def with_format(shape: Shape, parser: str, added_tokens: Mapping[str, int]) -> Shape:
    """Return a probed shape with the format that --tool-call-parser chooses."""
    named = call_formats.BY_NAME.get(parser, ())
    if named and shape.form not in named:
        # Where a name covers two formats, the tokenizer has the first one's tags or does not.
        first = named[0]
        has_tags = all(tag in added_tokens for tag in (first.opening, *first.inner_tags[:1]))
        shape = replace(shape, form=first if has_tags else named[-1])
    if shape.form is PLAIN:
        # A template's own way with tools would teach the model a format that nothing here reads.
        return Shape(text_parts=shape.text_parts, system=shape.system, alternates=shape.alternates)
    return shape


def _check(flag: str, value: str, names: Collection[str]) -> None:
    if value != "auto" and value not in names:
        raise StartupError(
            f"{flag} {value} is not a format that loraplex reads. Give auto, which goes by the "
            f"chat template, or one of: {', '.join(sorted(names))}."
        )
