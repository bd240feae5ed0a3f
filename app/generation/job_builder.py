"""This module builds a job from a request's parameters, and refuses what the engine cannot do."""

from array import array
from collections.abc import Collection, Sequence
from functools import cache

from adapters.identity import AdapterRef
from adapters.tokens import MAX_ADDED_TOKENS
from app.errors import ApiError
from app.generation import prompts
from app.generation.features import check_features
from app.generation.grammar_tokens import for_tokenizer
from app.generation.job import GenerationJob
from app.generation.logprob_limit import check_entries, check_prompt_entries
from app.generation.params import SamplingParams
from app.generation.seeds import choice_seeds
from app.generation.tokenizer import Tokenizer
from app.generation.truncation import Truncation, encode_whole
from engines.protocol import EngineInfo, Grammar, Request, Sampling

_MIN_TEMPERATURE = 1e-5
"""Sampling is greedy below this temperature, because dividing by it could overflow."""
_INLINE_CHARS = 2048
_INLINE_TOKENS = 16384


def is_long(params: SamplingParams, given: Sequence[prompts.Prompt]) -> bool:
    """Return whether building the job could take over a millisecond, and so needs a thread."""
    chars = sum(len(text) + 32 for text in (*given, *params.bad_words) if isinstance(text, str))
    tokens = sum(map(len, given)) + len(params.allowed_token_ids)
    return chars > _INLINE_CHARS or tokens > _INLINE_TOKENS


def tokenize(
    tokenizer: Tokenizer,
    info: EngineInfo,
    prompt: prompts.Prompt,
    max_tokens: int,
    *,
    add_special_tokens: bool,
    param: str,
    truncation: Truncation | None = None,
) -> list[int]:
    """Return the prompt's token ids, checked against the vocabulary and the context length.

    The context must have room for `max_tokens` after the prompt.
    """
    limit = info.max_model_len
    if truncation:
        length = truncation.length(limit, max_tokens)
        if isinstance(prompt, str):
            whole = encode_whole(
                tokenizer,
                prompt,
                add_special_tokens=add_special_tokens,
                max_model_len=limit,
                param=param,
            )
            prompt = prompts.or_bos(tokenizer, whole, param)
        prompt = truncation.cut(prompt, length)
    elif isinstance(prompt, str):
        tokens = prompts.encode(
            tokenizer, prompt, add_special_tokens=add_special_tokens, limit=limit
        )
        if tokens is None:
            most = prompts.max_characters(limit)
            excess = f"over {most} characters" if len(prompt) > most else "more"
            raise ApiError(
                f"This model's maximum context length is {limit} tokens, and `{param}` alone has "
                f"{excess}. Shorten it.",
                param=param,
                code="context_length_exceeded",
            )
        prompt = prompts.or_bos(tokenizer, tokens, param)
    prompts.check_fits(len(prompt), max_tokens, limit, param)
    prompts.check_token_ids(prompt, tokenizer.vocab_size(info.vocab_size), param)
    return list(map(_token_ids(info.vocab_size + MAX_ADDED_TOKENS).__getitem__, prompt))


@cache
def _token_ids(vocab_size: int) -> tuple[int, ...]:
    """Return one `int` object for each id.

    Prompts that share these take a fifth of the memory, and a million tokens are freed at once.
    """
    return tuple(range(vocab_size))


def build_job(
    tokenizer: Tokenizer,
    info: EngineInfo,
    params: SamplingParams,
    adapter: AdapterRef | None,
    tokens: Sequence[list[int]],
    *,
    max_tokens: int,
    choices: int,
    logprobs: int | None = None,
    prompt_logprobs: bool = False,
    grammar: Grammar | None = None,
    end_token: int | None = None,
) -> GenerationJob:
    """Build the job for these tokenized prompts.

    `prompt_logprobs` scores the prompt for `echo`, with `logprobs` alternatives.
    `end_token` is an extra end-of-sequence token, such as the one that an adapter was trained with.
    """
    vocab_size = tokenizer.vocab_size(info.vocab_size)
    _check_lengths(params, max_tokens, grammar)
    prompt_top_logprobs = _prompt_top_logprobs(params, logprobs if prompt_logprobs else None)
    if params.prompt_logprobs is not None:
        check_prompt_entries(sum(map(len, tokens)), params.prompt_logprobs, "prompt_logprobs")
    if params.logprob_token_ids:
        _check_logprob_token_ids(params, logprobs, vocab_size)
        logprobs = len(params.logprob_token_ids)
    # An open-ended reply mostly ends long before the context does. `Run` counts it as it grows.
    length = params.min_tokens if params.open_ended and not params.ignore_eos else max_tokens
    check_entries(len(tokens) * choices * length, logprobs, params.logprobs_field)
    prompts.check_token_ids(params.stop_token_ids, vocab_size, "stop_token_ids")
    _check_can_be_sampled(params.logit_bias, tokenizer, vocab_size, "logit_bias")
    _check_can_be_sampled(params.allowed_token_ids, tokenizer, vocab_size, "allowed_token_ids")
    own_ends = [end_token] if end_token is not None and end_token < vocab_size else []
    ends = () if params.ignore_eos else (*tokenizer.eos_token_ids, *own_ends)
    # The likeliest token has at least 1 / vocab_size of the mass, so a smaller top_p is greedy.
    keeps_one = params.top_k == 1 or params.top_p * vocab_size <= 1
    cold = params.temperature < _MIN_TEMPERATURE
    greedy = cold or keeps_one
    # Processed log-probabilities show the filters, except at temperature 0.
    top_k = 1 if keeps_one else params.top_k
    sampling = Sampling(
        max_tokens=max_tokens,
        temperature=0.0 if greedy else params.temperature,
        top_p=1.0 if greedy else params.top_p,
        top_k=top_k if not cold and 0 < top_k < vocab_size else 0,
        min_p=0.0 if greedy else params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        logit_bias={token: bias for token, bias in params.logit_bias.items() if bias},
        bad_words=_bad_words(params, tokenizer, vocab_size),
        stop_token_ids=frozenset((*ends, *params.stop_token_ids)),
        min_tokens=params.min_tokens,
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs or params.prompt_logprobs is not None,
        guide=for_tokenizer(grammar, tokenizer) if grammar else None,
        allowed_token_ids=params.allowed_token_ids,
        logprob_token_ids=params.logprob_token_ids,
        prompt_top_logprobs=prompt_top_logprobs,
    )
    check_features(info, params, sampling)
    request = Request(
        prompts=tuple(tokens),
        seeds=choice_seeds(params.seed, choices),
        sampling=sampling,
        adapter=adapter,
        cache_salt=params.cache_salt or None,
        lazy_logprobs=True,
        priority=params.priority,
        open_ended=params.open_ended and len(tokens[0]) + max_tokens == info.max_model_len,
    )
    return GenerationJob(
        request,
        [array("i", prompt) for prompt in tokens],
        tokenizer,
        stop=params.stop,
        stop_reasons=frozenset(params.stop_token_ids).difference(ends),
        keep_stop=params.include_stop_str_in_output,
        hidden=tokenizer.special_ids if params.skip_special_tokens else frozenset(),
    )


def _check_lengths(params: SamplingParams, max_tokens: int, grammar: Grammar | None) -> None:
    if params.min_tokens > max_tokens:
        raise ApiError(
            f"`min_tokens` is {params.min_tokens}, above the {max_tokens} tokens that may be "
            "generated. Lower it, or raise `max_tokens`.",
            param="min_tokens",
            code="invalid_value",
        )
    if grammar and (params.ignore_eos or params.min_tokens):
        param = "ignore_eos" if params.ignore_eos else "min_tokens"
        raise ApiError(
            f"`{param}` cannot go with structured output, which ends once complete. Remove it.",
            param=param,
            code="invalid_value",
        )


def _prompt_top_logprobs(params: SamplingParams, echoed: int | None) -> int | None:
    """Return how many alternatives a prompt token needs, if not as many as a sampled token.

    `echo` shows `echoed` of them, which are the likeliest even with `logprob_token_ids`.
    """
    if params.prompt_logprobs is not None:
        return max(params.prompt_logprobs, echoed or 0)
    return echoed if params.logprob_token_ids else None


def _check_logprob_token_ids(params: SamplingParams, logprobs: int | None, vocab_size: int) -> None:
    prompts.check_token_ids(params.logprob_token_ids, vocab_size, "logprob_token_ids")
    if logprobs is None:
        raise ApiError(
            f"`logprob_token_ids` needs `{params.logprobs_field}`. Set that too.",
            param="logprob_token_ids",
            code="invalid_value",
        )


def _check_can_be_sampled(
    tokens: Collection[int], tokenizer: Tokenizer, vocab_size: int, param: str
) -> None:
    prompts.check_token_ids(tokens, vocab_size, param)
    for token in tokens:
        if not tokenizer.knows(token):
            raise ApiError(
                f"`{param}` has the token id {token}, which is outside the tokenizer's "
                "vocabulary and is never sampled. Remove it.",
                param=param,
                code="invalid_value",
            )


def _bad_words(
    params: SamplingParams, tokenizer: Tokenizer, vocab_size: int
) -> tuple[tuple[int, ...], ...]:
    """Return the token sequences to ban.

    A word has other tokens after a space than without one, so both spellings are banned.
    """
    words = [word.lstrip(" ") or word for word in params.bad_words]
    spellings = [spelling for word in words for spelling in (word, f" {word}")]
    banned = [tuple(tokenizer.encode(text, add_special_tokens=False)) for text in spellings]
    # A sequence whose last token is banned on its own is redundant, and TensorRT-LLM refuses it.
    singles = {ids[0] for ids in banned if len(ids) == 1}
    needed = [ids for ids in banned if len(ids) == 1 or (ids and ids[-1] not in singles)]
    return tuple(dict.fromkeys(ids for ids in needed if max(ids) < vocab_size))
