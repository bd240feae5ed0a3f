"""These types carry a request from a route to the engine, and its output back."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import Struct, field, structs

from app.generation.tokenizer import Tokenizer
from engines.protocol import FinishReason, Logprobs, Request

Mix = tuple[tuple[str, float], ...]
"""A request's weighted mix lists each adapter's name and scale."""


@dataclass(frozen=True)
class RequestHead:
    """The head is what admission needs to know of a request, before any prompt is tokenized."""

    model: str | None
    lora: str | Mix | None
    choices: int
    """This counts the choices of all prompts together."""
    stream: bool


@dataclass(frozen=True)
class GenerationJob:
    """A job is the engine's request, with the rules for turning its tokens into text."""

    request: Request
    prompts: Sequence[Sequence[int]]
    """These are the request's prompts as arrays, which the garbage collector does not walk."""
    tokenizer: Tokenizer
    """This is the adapter's own tokenizer if it adds tokens, and else the model's."""
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    """If this is true, the text includes the stop string or stop token that ends a choice."""
    hidden: frozenset[int] = frozenset()
    """These tokens add no text."""
    continues_prompt: bool = True
    """This is false for a chat reply, which is decoded as a text of its own."""
    stop_reasons: frozenset[int] = frozenset()
    """These stop tokens are the request's own. The model's end tokens are no `stop_reason`."""

    def submitted(self) -> "GenerationJob":
        """Return the job without the request's lists of tokens, which only the engine needs."""
        return replace(self, request=structs.replace(self.request, prompts=()))


class ChoiceDelta(Struct):
    """This is a choice's new output in a stream, or all of its output otherwise."""

    index: int
    first: bool
    """This is true for a choice's first delta."""
    text: str = ""
    tokens: "array[int]" = field(default_factory=partial(array, "q"))
    offsets: "array[int]" = field(default_factory=partial(array, "q"))
    """Each offset says where a token starts in the choice's whole text."""
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """This is the stop string or stop token of the request that ended the choice."""
    class_logits: Sequence[float] = ()
