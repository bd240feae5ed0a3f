"""This module builds the job that scores prompts with a classifier head, and reads its logits."""

import math
from array import array
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from adapters.identity import AdapterRef
from adapters.sources.faults import is_file
from adapters.sources.files import TOKENIZER_CONFIG, read_json
from app.generation.job import GenerationJob
from app.generation.tokenizer import Tokenizer
from engines.protocol import Request, Sampling


def classification_job(
    tokenizer: Tokenizer,
    adapter: AdapterRef | None,
    prompts: Sequence[list[int]],
    *,
    cache_salt: str | None,
    priority: int,
) -> GenerationJob:
    """Build the job for these tokenized prompts. This blocks, to read the adapter's folder."""
    pad_token_id = _pad_token_id(tokenizer, adapter)
    request = Request(
        prompts=tuple(_up_to_pooled_token(prompt, pad_token_id) for prompt in prompts),
        seeds=(0,),
        sampling=Sampling(max_tokens=0, temperature=0.0),
        adapter=adapter,
        cache_salt=cache_salt,
        priority=priority,
        task="classify",
    )
    return GenerationJob(request, [array("i", prompt) for prompt in prompts], tokenizer)


def probabilities(logits: Sequence[float]) -> list[float]:
    """Return the softmax of several logits, or the sigmoid of one, as transformers does."""
    if len(logits) == 1:
        return probabilities([logits[0], 0.0])[:1]
    highest = max(logits)
    weights = [math.exp(logit - highest) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def _up_to_pooled_token(prompt: list[int], pad_token_id: int | None) -> list[int]:
    """transformers scores the last token that is not padding, or else the first."""
    end = len(prompt)
    while end > 1 and prompt[end - 1] == pad_token_id:
        end -= 1
    return prompt[:end]


def _pad_token_id(tokenizer: Tokenizer, adapter: AdapterRef | None) -> int | None:
    """Trainers put their tokenizer's padding token in the model's config, which is not saved."""
    if adapter and (text := _saved_pad_token(adapter)):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        return tokens[0] if len(tokens) == 1 else None
    return tokenizer.config_pad_token_id


@lru_cache(maxsize=1024)
def _saved_pad_token(adapter: AdapterRef) -> str | None:
    file = Path(adapter.path, TOKENIZER_CONFIG)
    match read_json(file) if is_file(file) else None:
        case {"pad_token": str(text) | {"content": str(text)}}:
            return text
    return None
