"""This module decides whether a server's answers match the adapter, the base model or neither.

The reference models score the server's own tokens. Two generated texts would diverge for good after
one near-tie that rounds the other way, but scores do not.

The server's base model is scored too. On a quantised server, its error is what quantisation costs
with no adapter, and so it tells how much error to expect of an adapter that is applied correctly.
"""

from dataclasses import dataclass, field
from itertools import takewhile
from statistics import fmean
from typing import Literal

from adapters.errors import LoraplexError
from app.cli.adapter.answers import Answer, Token
from app.cli.adapter.reference import Reference, Score

EXACT = 1e-3
"""A mean error below this is explained by float32 rounding."""
_CLEARLY = 2
"""One model explains the answers clearly better when its error is this many times smaller."""
BASE_ERROR_FACTOR = 2
"""On a quantised server, an adapter may be off by this many times the base model's error."""
MOST_QUANTIZATION_ERROR = 1.5
"""A base model with a larger mean error is taken to be another model."""


@dataclass
class PromptComparison:
    """This holds the answers of the server and of both reference models to one prompt."""

    prompt: str
    server: str
    ids: list[int]
    """These are the prompt's token ids: the server's if it reported them, else the reference's."""
    completion: list[int]
    tokens: list[Token]
    prompt_fault: str | None
    base: str = ""
    adapter: str = ""


@dataclass
class Report:
    match: Literal["adapter", "base", "neither", "both"]
    comparisons: list[PromptComparison]
    adapter_error: float
    base_error: float
    tolerance: float
    wrong_scale: bool
    quantization: str | None
    """This is what the server says is quantised, if it says so."""
    served_base_error: float | None
    """This is the error of the server's base model against the reference's, if it was measured."""
    base_differs: bool
    """This is true if `served_base_error` is more than bfloat16's rounding explains."""
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.match == "adapter" and not any(c.prompt_fault for c in self.comparisons)


def judge(
    reference: Reference,
    answers: dict[str, Answer],
    base_answers: dict[str, Answer],
    count: int,
    *,
    chat: bool,
    quantization: str | None,
    tolerance: float | None,
) -> Report:
    comparisons = [_compare(reference, *item, chat=chat) for item in answers.items()]
    if not any(comparison.completion for comparison in comparisons):
        raise LoraplexError(
            "The server gave no tokens to compare. Try --chat, or another --prompt."
        )
    served = [token for comparison in comparisons for token in comparison.tokens]

    def scores() -> list[Score]:
        return [score for c in comparisons for score in reference.score(c.ids, c.completion)]

    def greedy(comparison: PromptComparison) -> str:
        return reference.decode(
            reference.greedy(reference.encode(comparison.prompt, chat=chat), count)
        )

    served_base_error = _served_base_error(reference, base_answers, chat=chat)
    base_error = _error(served, scores())
    for comparison in comparisons:
        comparison.base = greedy(comparison)
    reference.attach()
    exact = scores()
    error = _error(served, exact)
    for comparison in comparisons:
        comparison.adapter = greedy(comparison)

    notes, wrong_scale = list(reference.notes), False
    inexact = min(error, base_error) > EXACT
    if inexact:
        fits = []
        for factor, cause in reference.mistaken_scales().items():
            with reference.scaled(factor):
                fits.append((_error(served, scores()), factor, cause))
        best, factor, cause = min(fits)
        if wrong_scale := _CLEARLY * best < min(error, base_error):
            hint = f", as with {cause}" if cause else ""
            notes.append(
                f"The answers are closest to the adapter at {factor:.3g} times its scale "
                f"(mean error {best:.4f}){hint}."
            )
    rounding = EXACT
    base_noise = served_base_error or 0.0
    if inexact or base_noise > EXACT:
        reference.round_to_bfloat16()
        rounding = max(EXACT, 3 * _rounding(served, exact, scores()))
    if tolerance is None:
        tolerance = rounding
        # Unless the server says that it is quantised, a base that differs may be the wrong model.
        if quantization and base_noise <= MOST_QUANTIZATION_ERROR:
            tolerance = max(rounding, BASE_ERROR_FACTOR * base_noise)

    if not any(token.logprob is not None for token in served):
        notes.append("The server gave no log-probabilities, so only its tokens were compared.")
    if all(a.prompt_ids is None for a in answers.values()):
        notes.append("The server gave no prompt token ids, so at most their number was compared.")
    match = "neither" if wrong_scale else _match(error, base_error, tolerance)
    return Report(
        match=match,
        comparisons=comparisons,
        adapter_error=error,
        base_error=base_error,
        tolerance=tolerance,
        wrong_scale=wrong_scale,
        quantization=quantization,
        served_base_error=served_base_error,
        base_differs=base_noise > rounding,
        notes=notes,
    )


def _served_base_error(
    reference: Reference, answers: dict[str, Answer], *, chat: bool
) -> float | None:
    """Return the error of the server's base model. The reference must not have the adapter yet."""
    served, scores = [], []
    for prompt, answer in answers.items():
        comparison = _compare(reference, prompt, answer, chat=chat)
        # The reference may have the adapter's own chat template, which the base model does not use.
        if answer.prompt_ids or not comparison.prompt_fault:
            served += comparison.tokens
            scores += reference.score(comparison.ids, comparison.completion)
    return _error(served, scores) if served else None


def _match(
    adapter: float, base: float, tolerance: float
) -> Literal["adapter", "base", "neither", "both"]:
    if min(adapter, base) > tolerance:
        return "neither"
    if base > max(EXACT, _CLEARLY * adapter):
        return "adapter"
    return "base" if adapter > max(EXACT, _CLEARLY * base) else "both"


def _compare(reference: Reference, prompt: str, answer: Answer, *, chat: bool) -> PromptComparison:
    ids = reference.encode(prompt, chat=chat)
    if not ids:
        raise LoraplexError("A prompt has no tokens. Give --prompt some text.")
    fault = None
    if answer.prompt_ids not in (None, ids):
        fault = f"the server read {answer.prompt_ids}, and transformers {ids}"
    elif answer.prompt_length not in (None, len(ids)):
        fault = f"the server counted {answer.prompt_length} tokens, and transformers {len(ids)}"
    tokens = answer.tokens or [
        Token("", id, None, []) for id in reference.tokens_of_text(answer.text)
    ]
    found = (reference.token_of(t.spelling) if t.id is None else t.id for t in tokens)
    # Scoring stops at the first token whose id is unknown.
    completion = [id for id in takewhile(lambda id: id is not None, found) if id is not None]
    ids = answer.prompt_ids or ids
    if not all(0 <= id < reference.vocab for id in ids + completion):
        raise LoraplexError("The server uses tokens that this base model lacks. Check --model.")
    return PromptComparison(prompt, answer.text, ids, completion, tokens[: len(completion)], fault)


def _error(served: list[Token], scores: list[Score]) -> float:
    """Return the mean distance between the server and a model over all positions, in nats."""
    errors = []
    for token, score in zip(served, scores, strict=True):
        not_greedy = score.top[0] - score.logprob
        pairs = list(zip(token.top, score.top, strict=False))
        if token.logprob is not None:
            pairs.append((token.logprob, score.logprob))
        errors.append(not_greedy + fmean([abs(a - b) for a, b in pairs] or [0]))
    return fmean(errors)


def _rounding(served: list[Token], exact: list[Score], rounded: list[Score]) -> float:
    """Return how far rounding to bfloat16 alone moves the figures that the server reported."""
    errors = []
    for token, one, other in zip(served, exact, rounded, strict=True):
        pairs = [(one.logprob, other.logprob), *zip(one.top, other.top, strict=True)]
        errors.append(fmean(abs(a - b) for a, b in pairs[: 1 + len(token.top)]))
    return fmean(errors)
