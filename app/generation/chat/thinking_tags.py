"""This module knows the tags between which models think, and whether a prompt has opened them."""

from dataclasses import dataclass
from typing import Literal

Start = Literal["open", "possible", "closed"]
"""A reply starts inside a thought, or may open one, or comes after the prompt has closed one."""


@dataclass(frozen=True)
class ThinkingTags:
    opening: str
    closing: str
    label: str = ""
    """This word follows the opening tag."""

    @property
    def full_opening(self) -> str:
        return self.opening + self.label

    def start_after(self, prompt: str, continued: str | None) -> Start:
        """Return how a reply starts. `continued` is the text of the message that it continues.

        Only the prompt's end counts, so a tag in a user's message opens nothing.
        """
        end = prompt.rstrip()
        if end.endswith(self.full_opening):
            return "open"
        if continued and continued.strip():
            # The template itself may have opened the thought, just before the message's text.
            before = end.removesuffix(continued.strip()).rstrip()
            opened = before.endswith(self.full_opening) or self.full_opening in continued
            return "open" if opened and self.closing not in continued else "closed"
        return "closed" if end.endswith(self.closing) else "possible"


THINK = ThinkingTags("<think>", "</think>")
MISTRAL = ThinkingTags("[THINK]", "[/THINK]")
GEMMA4 = ThinkingTags("<|channel>", "<channel|>", "thought")
SEED_OSS = ThinkingTags("<seed:think>", "</seed:think>")

BY_NAME = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "kimi_k2"), THINK),
    **dict.fromkeys(("minimax_m2", "nemotron_v3", "olmo3", "step3"), THINK),
    "mistral": MISTRAL,
    "gemma4": GEMMA4,
    "seed_oss": SEED_OSS,
}
"""These are the values of --reasoning-parser beside `auto`. They are vLLM's."""


def tags_in(template: str) -> ThinkingTags | None:
    """Return the tags that a chat template's text uses, if it is a thinking model's."""
    for tags in (THINK, MISTRAL, GEMMA4, SEED_OSS):
        if tags.opening in template or tags.closing in template:
            return tags
    return None


def choose_tags(template: str, parser: str | None, *, budgeted: bool) -> ThinkingTags | None:
    """Return the tags for a request, or None if nothing says that its model may think."""
    if parser in BY_NAME:
        return BY_NAME[parser]
    # An adapter can have learnt to think under a template that knows nothing of it.
    return tags_in(template) or (THINK if parser or budgeted else None)
