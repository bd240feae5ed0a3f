"""This module builds the parts of a response that completions and chat have in common."""

import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from functools import cache

from app.api.prompt_logprobs import prompt_logprobs
from app.api.schemas.base import Json
from app.api.schemas.sampling import SamplingBody
from app.generation.chat.reply import ReplyParser
from app.generation.job import ChoiceDelta
from app.generation.run import Run
from app.serving.service import Service
from engines.protocol import LOWEST_LOGPROB, Logprobs, Summary

DONE = b"data: [DONE]\n\n"


class Envelope:
    """An envelope wraps one response's choices with its id, model, usage and batching figures."""

    def __init__(self, service: Service, body: SamplingBody, id_prefix: str, kind: str) -> None:
        info = service.engine.info
        self._body = body
        # Every token needs these, and a pydantic model's fields are slow to read.
        self._include_usage = body.stream_options.include_usage
        self._continuous_usage = body.stream_options.continuous_usage_stats
        self._token_ids = body.return_token_ids
        self.tokenizer = service.tokenizer
        """It spells the tokens. The route replaces it with its job's, once it has one."""
        self._parsers: Sequence[ReplyParser] = ()
        self._common_fields: Json = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "system_fingerprint": _fingerprint(
                service.version,
                service.registry.base_name,
                info.name,
                info.device,
                info.dtype,
                info.deterministic,
                *_model_choices(service),
            ),
        }

    def whole(self, run: Run, choices: list[Json]) -> Json:
        """Return the body of a response that is not streamed."""
        return {
            **self._common_fields,
            "model": run.model,
            "choices": choices,
            "usage": self._usage(run),
            "batching": batching(run.summary),
        }

    def chunks(self, run: Run, choices: list[Json]) -> list[Json]:
        """Return one stream chunk for each choice, and a last one with usage if requested."""
        chunks = []
        for choice in choices:
            chunk = dict(self._common_fields, model=run.model, choices=[choice])
            if self._include_usage:
                chunk["usage"] = self._usage(run) if self._continuous_usage else None
            chunks.append(chunk)
        if run.done and self._include_usage:
            chunks.append(self.whole(run, []))
        elif run.done:
            chunks[-1]["batching"] = batching(run.summary)
        return chunks

    def choice(self, run: Run, delta: ChoiceDelta) -> Json:
        """Return the fields that a choice has on both routes."""
        choice: Json = {
            "index": delta.index,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "seed": run.seeds[delta.index],
        }
        if self._token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def prompt_logprobs(self, run: Run, delta: ChoiceDelta) -> Json:
        """Return the field `prompt_logprobs` if it is asked for. `delta` is a choice's first."""
        alternatives = self._body.prompt_logprobs
        if alternatives is None:
            return {}
        prompt = run.job.prompts[run.prompt_index(delta.index)]
        entries = prompt_logprobs(self.tokenizer, prompt, delta.prompt_logprobs, alternatives)
        return {"prompt_logprobs": entries}

    def token_label(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.tokenizer.token_text(token)

    def logprob_entry(self, token: int, score: Logprobs) -> Json:
        """Return a generated token with its alternatives, as chat and Responses list it."""
        top = [self._scored_token(*pair) for pair in score.top]
        return self._scored_token(token, score.logprob) | {"top_logprobs": top}

    def count_reasoning(self, parsers: Sequence[ReplyParser]) -> None:
        """Make `usage` report the tokens of the thoughts that these parsers find."""
        self._parsers = parsers

    def _scored_token(self, token: int, logprob: float) -> Json:
        return {
            "token": self.token_label(token),
            "logprob": finite(logprob),
            "bytes": list(self.tokenizer.token_bytes(token)),
        }

    def _usage(self, run: Run) -> Json:
        counts = usage(run)
        if self._parsers:
            thought = sum(parser.reasoning_tokens for parser in self._parsers)
            counts["completion_tokens_details"] = {"reasoning_tokens": thought}
        return counts


def usage(run: Run) -> Json:
    return {
        "prompt_tokens": run.prompt_tokens,
        "completion_tokens": run.completion_tokens,
        "total_tokens": run.prompt_tokens + run.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": run.summary.cached_tokens},
    }


def batching(summary: Summary) -> Json:
    """Return the response's `batching` object, which tells how the engine ran the request."""
    mean, queue = summary.mean_requests, summary.queue_ms
    return {
        "steps": summary.steps,
        "mean_requests": None if mean is None else round(mean, 2),
        "max_requests": summary.max_requests,
        "queue_ms": None if queue is None else round(queue, 2),
        "adapter_source": summary.adapter_source,
        "adapter_digest": summary.adapter_digest,
    }


def finite(logprob: float) -> float:
    """Clamp a log-probability, because JSON cannot express minus infinity."""
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def _model_choices(service: Service) -> list[str]:
    """List the choices that differ from the defaults, which add nothing to the fingerprint."""
    settings, info = service.settings, service.engine.info
    choices = {
        "decoder": None if info.model_impl == "fused" else info.model_impl,
        "quantization": info.quantization,
        "kv_cache_dtype": None if info.kv_cache_dtype == "auto" else info.kv_cache_dtype,
        "processed_logprobs": settings.logprobs_mode == "processed_logprobs",
        "revision": settings.revision,
        "overrides": settings.hf_overrides,
        "tokenizer": settings.tokenizer,
        "template": settings.chat_template,
        "template_kwargs": settings.default_chat_template_kwargs,
        "defaults": dict(service.request_defaults.values),
        "reasoning": settings.reasoning_parser,
        "tool_calls": None if settings.tool_call_parser == "auto" else settings.tool_call_parser,
    }
    return [json.dumps([name, value], sort_keys=True) for name, value in choices.items() if value]


@cache
def _fingerprint(*configuration: object) -> str:
    """Hash everything that could change a seeded answer, except the adapter.

    The response reports the adapter's digest separately.
    """
    return "fp_" + hashlib.sha256(repr(configuration).encode()).hexdigest()[:10]
