"""This module refuses a request that needs a feature which the engine lacks."""

from collections.abc import Iterator

from app.errors import ApiError
from app.generation.params import SamplingParams
from engines.protocol import OPT_IN_FEATURES, EngineInfo, Feature, Sampling

_NOT_OPTED_IN = "It does not say that it has this feature. Leave it out, or use --engine native."


def check_features(info: EngineInfo, params: SamplingParams, sampling: Sampling) -> None:
    if info.unsupported or not info.opted_in >= OPT_IN_FEATURES:
        for feature, param in _features(params, sampling):
            require_feature(info, feature, param)


def require_feature(
    info: EngineInfo, feature: Feature, param: str, *, called: str | None = None
) -> None:
    """Refuse the field `param` unless the engine has this feature, which the error has `called`."""
    reason = info.unsupported.get(feature)
    if not reason and feature in OPT_IN_FEATURES and feature not in info.opted_in:
        reason = _NOT_OPTED_IN
    if reason:
        raise ApiError(
            f"{called or f'`{param}`'} is not supported by the engine ({info.name}): {reason}",
            param=param,
            code="unsupported_parameter",
        )


def _features(params: SamplingParams, sampling: Sampling) -> Iterator[tuple[Feature, str]]:
    """Yield each engine feature that the request needs, with the field that asks for it."""
    needs: list[tuple[Feature, str, object]] = [
        ("seed", "seed", params.seed is not None and sampling.temperature),
        ("penalties", "presence_penalty", sampling.presence_penalty),
        ("penalties", "frequency_penalty", sampling.frequency_penalty),
        ("penalties", "repetition_penalty", sampling.repetition_penalty != 1),
        ("min_p", "min_p", sampling.min_p),
        ("min_tokens", "min_tokens", sampling.min_tokens),
        ("logit_bias", "logit_bias", sampling.logit_bias),
        ("bad_words", "bad_words", sampling.bad_words),
        ("allowed_token_ids", "allowed_token_ids", sampling.allowed_token_ids),
        ("logprob_token_ids", "logprob_token_ids", sampling.logprob_token_ids),
        ("prompt_top_logprobs", "prompt_logprobs", params.prompt_logprobs is not None),
        ("prompt_logprobs", "prompt_logprobs", params.prompt_logprobs is not None),
        ("prompt_logprobs", "echo", sampling.prompt_logprobs),
        ("prompt_top_logprobs", "echo", sampling.prompt_top_logprobs is not None),
        ("top_logprobs", "logprobs", sampling.logprobs),
        ("guide", params.grammar_field, sampling.guide),
        ("cache_salt", "cache_salt", params.cache_salt),
        ("priority", "priority", params.priority),
    ]
    return ((feature, param) for feature, param, used in needs if used)
