"""This module checks and applies the flags that say how chats are written and read."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from app.generation.chat import call_formats, thinking_tags
from app.generation.chat.call_formats import PLAIN
from app.generation.chat.conversation import check_variables
from app.generation.chat.shape import Shape
from app.settings import Settings
from engines.protocol import StartupError


def check_chat_flags(settings: Settings) -> None:
    _check("--reasoning-parser", settings.reasoning_parser or "auto", thinking_tags.BY_NAME)
    _check("--tool-call-parser", settings.tool_call_parser, call_formats.BY_NAME)
    try:
        check_variables(settings.default_chat_template_kwargs)
    except ValueError as error:
        raise StartupError(f"--default-chat-template-kwargs: {error}. Remove it.") from None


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
