"""This module limits a request's log-probability entries: its tokens and their alternatives."""

from app.errors import ApiError

MAX_ENTRIES = 16_000_000
"""A request may ask for this many, and this many may wait in memory to be sent."""
MAX_PROMPT_ENTRIES = 4_000_000
"""This limits the prompt tokens that an answer repeats, with their alternatives counted too."""


def check_entries(tokens: int, alternatives: int | None, param: str | None = None) -> None:
    """Refuse `tokens` tokens over all choices, if they have too many log-probabilities."""
    if alternatives is not None and tokens * (1 + alternatives) > MAX_ENTRIES:
        raise ApiError(
            f"{tokens} tokens over all choices, with {alternatives} alternatives each, are over "
            f"the limit of {MAX_ENTRIES} log-probabilities. Ask for fewer tokens, choices or "
            "alternatives, or split the request.",
            param=param,
            code="too_many_logprobs",
        )


def check_prompt_entries(tokens: int, alternatives: int, param: str) -> None:
    """Refuse an answer that would repeat `tokens` prompt tokens, if that is too much."""
    entries = tokens * (1 + alternatives)
    if entries > MAX_PROMPT_ENTRIES:
        raise ApiError(
            f"`{param}` would repeat {entries} prompt tokens and alternatives, over the limit of "
            f"{MAX_PROMPT_ENTRIES}. Ask for fewer choices or alternatives, or split the request.",
            param=param,
        )
