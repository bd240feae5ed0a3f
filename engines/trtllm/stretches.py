"""This module divides a choice's output into stretches, each of which is an upstream request.

Upstream reserves KV cache up to a request's last possible token, so a few chats that may use the
whole context would fill it. A stretch reserves little. Its prompt includes the output so far, whose
KV upstream reuses. Stretches begin at fixed positions, so that the load does not change what a
seed draws.
"""

from dataclasses import dataclass

from engines.protocol import Request

STRETCH = 1024
"""A stretch has this many tokens, unless no other can follow it."""
LAST_STRETCH = 8192
"""A stretch that no other can follow has at most this many tokens, if the request sets no limit."""


@dataclass(frozen=True)
class Stretches:
    max_tokens: int
    resumable: int
    """An upstream request can begin after at most this many tokens of the output."""
    divided: bool = True
    """If this is false, the whole output is one stretch."""

    def at(self, position: int) -> range:
        """Return the positions of the stretch that has this position of the output."""
        if not self.divided:
            return range(self.max_tokens)
        start = min(position, self.resumable) // STRETCH * STRETCH
        is_last = start + STRETCH > self.resumable
        return range(start, self.max_tokens if is_last else min(start + STRETCH, self.max_tokens))


def plan_stretches(request: Request, prompt_length: int, max_prompt: int) -> Stretches:
    """`max_prompt` is the longest prompt that upstream takes."""
    sampling = request.sampling
    max_tokens = max(1, sampling.max_tokens)
    # Upstream cannot begin in the middle of a grammar.
    resumable = 0 if sampling.guide else max(0, max_prompt - prompt_length)
    if request.open_ended:
        bound = resumable // STRETCH * STRETCH + LAST_STRETCH
        max_tokens = min(max_tokens, max(bound, sampling.min_tokens))
    # Each stretch has other random numbers. Seeds were released as drawing a reply in one piece, so
    # a sampled reply is divided only if it would otherwise reserve the whole context.
    divided = request.open_ended or sampling.temperature == 0
    return Stretches(max_tokens, resumable, divided)
