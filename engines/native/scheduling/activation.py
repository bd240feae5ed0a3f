"""Finds the position from which an adapter applies to a sequence.

An activated LoRA (aLoRA) leaves all that precedes its invocation to the base model. Those tokens
have the base model's KV, so the base model and all such adapters share their pages.
"""

from collections.abc import Sequence

NEVER = 2**62


def adapted_from(prompt: Sequence[int], invocation_tokens: Sequence[int]) -> int:
    """Return where the prompt's last invocation starts. As in PEFT, it is `NEVER` without one."""
    if not invocation_tokens:
        return 0
    # Python's search through text takes linear time, but only when it goes forwards.
    distance = _reversed_text(prompt).find(_reversed_text(invocation_tokens))
    return NEVER if distance < 0 else len(prompt) - distance - len(invocation_tokens)


def _reversed_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, reversed(tokens)))
