"""These are a request's sampling parameters, in a form that belongs to no one route."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from app.generation.truncation import Truncation
from engines.protocol import Grammar


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The fields mean what they do in vLLM. The route has already checked their ranges."""

    seed: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    min_tokens: int
    bad_words: tuple[str, ...]
    stop: tuple[str, ...]
    stop_token_ids: tuple[int, ...]
    include_stop_str_in_output: bool
    ignore_eos: bool
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    allowed_token_ids: tuple[int, ...] = ()
    logprob_token_ids: tuple[int, ...] = ()
    prompt_logprobs: int | None = None
    priority: int = 0
    truncation: Truncation | None = None
    """This holds `truncate_prompt_tokens` and `truncation_side`. A route gives it to `tokenize`."""
    grammar: Grammar | None = None
    """The client's constraint on the answer. A route may embed it in the grammar of a reply."""
    grammar_field: str = "response_format"
    """An error names this field of the request if the engine cannot enforce a grammar."""
    logprobs_field: str = "logprobs"
    """An error names this field if the request asks for too many log-probabilities."""
    open_ended: bool = False
    """This is true if the request sets no `max_tokens`, and so may use the rest of the context."""
