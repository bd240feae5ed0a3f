"""This module splits a reply into its thought and its answer while it is being generated."""

from collections.abc import Collection
from typing import Literal

from app.generation.chat.tag_finder import TagFinder
from app.generation.chat.thinking_tags import Start, ThinkingTags


class ThinkingSplitter:
    """A thought can only come first. Later tags are part of the answer.

    With `separate`, the thought loses its tags and the whitespace around it, and the answer its
    first line breaks. Otherwise the two add up to the reply, less the tags that are `hidden`.
    """

    def __init__(
        self, tags: ThinkingTags, start: Start, *, separate: bool, hidden: Collection[str] = ()
    ) -> None:
        self.stage: Literal["start", "thought", "gap", "answer"] = "start"
        self.span: tuple[int, int | None] | None = None
        """This is where the thought starts in the reply's text and, once it has, where it ends."""
        if start == "open":
            self.stage, self.span = "thought", (0, None)
        self._tags = tags
        self._separate = separate
        self._hidden = hidden
        self._finder = TagFinder(tags.closing)
        self._spaces: list[str] = []
        self._started = ""
        """This could still become the opening tag. The whitespace before it is in `_spaces`."""
        self._trims = separate
        self._read = 0

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """Read more text, and return what is now certain of the thought and of the answer."""
        self._read += len(text)
        thought = ""
        if self.stage == "start":
            thought, text = self._open(text, last=last)
        if self.stage == "thought":
            words, rest = self._finder.push(text)
            text = ""
            if rest is not None:
                ending, text = self._close(rest)
                words += ending
            elif last:
                held = self._finder.flush()
                words += held.rstrip() if self._separate else held
            if self._trims:
                words = words.lstrip()
                self._trims = not words
            thought += words
        if self.stage == "gap" and (text := text.lstrip("\n")):
            self.stage = "answer"
        return thought, text

    def _open(self, text: str, *, last: bool) -> tuple[str, str]:
        """Find out whether the reply opens a thought. Return the tag as shown, and the rest."""
        tags = self._tags
        if not self._started:
            words = text.lstrip()
            self._spaces.append(text[: len(text) - len(words)])
            text = words
        self._started += text
        if self._started.startswith(tags.full_opening):
            rest = self._started.removeprefix(tags.full_opening)
            self.stage, self.span = "thought", (self._read - len(rest), None)
            return self._shown("".join(self._spaces), tags.opening, tags.label), rest
        if not last and tags.full_opening.startswith(self._started):
            return "", ""
        self.stage = "answer"
        return "", "".join([*self._spaces, self._started])

    def _close(self, text: str) -> tuple[str, str]:
        """End the thought at the tag in this text. Return the tag as shown, and the rest."""
        assert self.span
        spaces, tag, rest = text.partition(self._tags.closing)
        self.span = self.span[0], self._read - len(rest) - len(tag)
        self.stage = "gap" if self._separate else "answer"
        return self._shown(spaces, tag), rest

    def _shown(self, *texts: str) -> str:
        if self._separate:
            return ""
        return "".join(text for text in texts if text not in self._hidden)
