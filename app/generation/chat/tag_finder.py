"""This module finds a tag in a text that arrives in pieces."""


class TagFinder:
    """A finder holds back what could be the tag's start, and the whitespace before that."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._initial = tag[0]
        self._spaces: list[str] = []
        self._started = ""

    def push(self, text: str) -> tuple[str, str | None]:
        """Return the text that is certain to come before the tag, and the rest once it is found.

        The rest begins with the whitespace before the tag. The finder then starts afresh.
        """
        # Nearly every token takes this way.
        if not (self._started or self._spaces or self._initial in text or text[-1:].isspace()):
            return text, None
        text = self._started + text
        at = text.find(self._tag)
        found = at >= 0
        if not found:
            at = self._start_of_unfinished_tag(text)
        words = text[:at].rstrip()
        certain = ""
        if words:
            certain, self._spaces = "".join([*self._spaces, words]), []
        if at > len(words):
            self._spaces.append(text[len(words) : at])
        self._started = text[at:]
        return certain, self.flush() if found else None

    def flush(self) -> str:
        """Return the text that is held back."""
        held = "".join([*self._spaces, self._started])
        self._spaces, self._started = [], ""
        return held

    def _start_of_unfinished_tag(self, text: str) -> int:
        at = text.find(self._initial, max(0, len(text) - len(self._tag)))
        while at >= 0 and not self._tag.startswith(text[at:]):
            at = text.find(self._initial, at + 1)
        return len(text) if at < 0 else at
