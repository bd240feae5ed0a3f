"""This module writes `prompt_logprobs` in vLLM's shape."""

from collections.abc import Iterator, Sequence
from itertools import islice

from app.api.schemas.base import Json
from app.generation.tokenizer import Tokenizer
from engines.protocol import LOWEST_LOGPROB, Logprobs


def prompt_logprobs(
    tokenizer: Tokenizer, prompt: Sequence[int], scores: Sequence[Logprobs], alternatives: int
) -> Iterator[dict[int, Json] | None]:
    """Yield an entry for each prompt token, with that token first and then the likeliest ones.

    An entry is made only as it is written, so a long answer never exists as objects.
    """

    def describe(token: int, logprob: float, rank: int | None) -> Json:
        text = tokenizer.token_text(token)
        return {"logprob": max(logprob, LOWEST_LOGPROB), "rank": rank, "decoded_token": text}

    # The first token has no log-probability, because nothing precedes it.
    yield None
    for token, score in zip(islice(prompt, 1, None), scores, strict=True):
        entry = {token: describe(token, score.logprob, score.rank)}
        # If the prompt's token is among these, it takes its rank from here, so that ties differ.
        for rank, (candidate, logprob) in enumerate(score.top[:alternatives], start=1):
            entry[candidate] = describe(candidate, logprob, rank)
        yield entry
