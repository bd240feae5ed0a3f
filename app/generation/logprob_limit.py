"""This module limits a request's log-probability entries: its tokens and their alternatives."""

from app.errors import ApiError

MAX_ENTRIES = 16_000_000
"""A request may ask for this many, and this many may wait in memory to be sent."""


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
