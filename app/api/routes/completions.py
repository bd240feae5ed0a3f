"""This module serves POST /v1/completions."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from adapters.identity import AdapterRef
from app.api import limits
from app.api.body import read_body
from app.api.envelope import DONE, Envelope, finite
from app.api.json_output import encode
from app.api.openapi import documented
from app.api.schemas.base import Json
from app.api.schemas.completions import CompletionBody
from app.api.state import service_of
from app.api.streams import Reply
from app.errors import ApiError
from app.generation import job_builder, prompts
from app.generation.job import ChoiceDelta, GenerationJob, RequestHead
from app.generation.logprob_limit import check_prompt_entries
from app.generation.params import SamplingParams
from app.generation.run import Run
from app.generation.threads import offload
from app.generation.tokenizer import Tokenizer
from app.serving.service import Service
from engines.protocol import Logprobs

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def create_completion(request: Request) -> Response:
    """Continue one or more prompts."""
    body = await read_body(request, CompletionBody)
    head = RequestHead(body.model, body.chosen_lora, _count_choices(body), body.stream)
    params = await offload(body.sampling_params, when=body.grammar_field is not None)
    return Reply(_Completion(service_of(request), body, params), head)


def _count_choices(body: CompletionBody) -> int:
    """Return how many sequences the request generates, or refuse its `n` and `best_of`."""
    candidates = body.best_of or body.n
    if candidates < body.n:
        raise ApiError("`best_of` is below `n`. Raise it, or leave it out.", param="best_of")
    if candidates > body.n and body.stream:
        raise ApiError(
            "`best_of` above `n` cannot be streamed: the best are known only at the end. "
            "Remove `best_of` or `stream`.",
            param="best_of",
        )
    if len(body.prompts) * candidates > limits.CHOICES:
        raise ApiError(
            f"{len(body.prompts)} prompts with {candidates} choices each are over the limit of "
            f"{limits.CHOICES} choices. Split the request.",
            param="prompt",
        )
    return len(body.prompts) * candidates


class _Completion:
    """This is the `Endpoint` for one completion request."""

    end_of_stream = DONE

    def __init__(self, service: Service, body: CompletionBody, params: SamplingParams) -> None:
        self._service = service
        self._body = body
        self._params = params
        self._candidates = body.best_of or body.n
        self._envelope = Envelope(service, body, "cmpl", "text_completion")
        self._echoes: list[prompts.Echo] = []
        self._shared_tops: dict[int, list[msgspec.Raw]] = {}
        """These are the echoed prompts' `top_logprobs`, written once for all their choices."""

    async def build_job(self, adapter: AdapterRef | None) -> GenerationJob:
        body = self._body
        long = body.echo or job_builder.is_long(self._params, body.prompts)
        tokenizer = self._envelope.tokenizer = await self._service.tokenizer_for(adapter)
        return await offload(partial(self._build_job, tokenizer, adapter), when=long)

    def whole(self, run: Run, choices: list[ChoiceDelta]) -> Json:
        n = self._body.n
        if self._candidates > n:
            groups = [
                sorted(choices[start : start + self._candidates], key=_mean_logprob, reverse=True)
                for start in range(0, len(choices), self._candidates)
            ]
            choices = [choice for group in groups for choice in group[:n]]
        shown = [self._choice(run, delta) | {"index": i} for i, delta in enumerate(choices)]
        return self._envelope.whole(run, shown)

    def events(self, run: Run, deltas: list[ChoiceDelta]) -> list[Json]:
        return self._envelope.chunks(run, [self._choice(run, delta) for delta in deltas])

    def _build_job(self, tokenizer: Tokenizer, adapter: AdapterRef | None) -> GenerationJob:
        service, body = self._service, self._body
        special = body.add_special_tokens
        tokens = [
            job_builder.tokenize(
                tokenizer,
                service.engine.info,
                p,
                body.max_tokens,
                add_special_tokens=special,
                param="prompt",
                truncation=self._params.truncation,
            )
            for p in body.prompts
        ]
        logprobs = body.logprobs
        if logprobs is None and self._candidates > body.n and not body.logprob_token_ids:
            # `best_of` ranks the candidates by their log-probabilities.
            logprobs = 0
        job = job_builder.build_job(
            tokenizer,
            service.engine.info,
            self._params,
            adapter,
            tokens,
            max_tokens=body.max_tokens,
            choices=self._candidates,
            logprobs=logprobs,
            prompt_logprobs=body.echo and body.logprobs is not None,
            grammar=self._params.grammar,
        )
        self._check_repeated_prompts(sum(map(len, tokens)) * self._candidates)
        if body.echo:
            self._echoes = [
                self._echo(p, ids, job) for p, ids in zip(body.prompts, tokens, strict=True)
            ]
        return job

    def _check_repeated_prompts(self, prompt_tokens: int) -> None:
        """Check the fields that make each choice repeat its prompt."""
        body = self._body
        if body.echo:
            check_prompt_entries(prompt_tokens, body.logprobs or 0, "echo")
        if body.prompt_logprobs is not None:
            check_prompt_entries(prompt_tokens, body.prompt_logprobs, "prompt_logprobs")
        if body.return_token_ids:
            check_prompt_entries(prompt_tokens, 0, "return_token_ids")

    def _echo(self, prompt: prompts.Prompt, tokens: list[int], job: GenerationJob) -> prompts.Echo:
        service, body, truncation = self._service, self._body, self._params.truncation
        context = service.engine.info.max_model_len
        if truncation and len(tokens) == truncation.length(context, body.max_tokens):
            # Only the part that the model reads is echoed.
            prompt = tokens
        special = body.add_special_tokens
        return prompts.echo(job.tokenizer, prompt, tokens, job.hidden, add_special_tokens=special)

    def _choice(self, run: Run, delta: ChoiceDelta) -> Json:
        body = self._body
        choice = self._envelope.choice(run, delta)
        choice["text"] = delta.text
        if body.logprobs is not None:
            choice["logprobs"] = self._logprobs(run, delta)
        if delta.first:
            prompt = run.prompt_index(delta.index)
            if body.echo:
                choice["text"] = self._echoes[prompt].text + delta.text
            if body.return_token_ids:
                choice["prompt_token_ids"] = list(run.job.prompts[prompt])
            choice |= self._envelope.prompt_logprobs(run, delta)
        return choice

    def _logprobs(self, run: Run, delta: ChoiceDelta) -> Json:
        """Return a choice's `logprobs`. Its arrays are iterators, which run as they are written."""
        tokens: Iterable[int] = delta.tokens
        offsets: Iterable[int] = delta.offsets
        logprobs: Iterable[float | None] = (finite(score.logprob) for score in delta.logprobs)
        tops: Iterable[Any] = map(self._top, delta.tokens, delta.logprobs)
        if self._body.echo:
            prompt = run.prompt_index(delta.index)
            echo = self._echoes[prompt]
            offsets = (len(echo.text) + offset for offset in delta.offsets)
            if delta.first:
                tokens = chain(run.job.prompts[prompt], tokens)
                offsets = chain(echo.offsets, offsets)
                # The prompt's first token has no log-probability, because nothing precedes it.
                echoed = (finite(score.logprob) for score in delta.prompt_logprobs)
                logprobs = chain([None], echoed, logprobs)
                tops = chain([None], self._prompt_tops(run, delta), tops)
        return {
            "tokens": map(self._envelope.token_label, tokens),
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _prompt_tops(self, run: Run, delta: ChoiceDelta) -> Iterator[msgspec.Raw]:
        prompt = run.prompt_index(delta.index)
        if prompt in self._shared_tops:
            yield from self._shared_tops[prompt]
            return
        written = []
        following = run.job.prompts[prompt][1:]
        for token, score in zip(following, delta.prompt_logprobs, strict=True):
            top = msgspec.Raw(encode(self._top(token, score, self._body.logprobs)))
            yield top
            if self._body.n > 1:
                written.append(top)
        self._shared_tops[prompt] = written

    def _top(self, token: int, score: Logprobs, count: int | None = None) -> dict[str, float]:
        """Return the log-probabilities of the likeliest tokens and of the actual one, by text.

        `count` limits the likeliest, of which `prompt_logprobs` can ask for more than `echo`.
        If two tokens have the same text, the likelier one is kept.
        """
        top: dict[str, float] = {}
        for candidate, logprob in (*score.top[:count], (token, score.logprob)):
            top.setdefault(self._envelope.token_label(candidate), finite(logprob))
        return top


def _mean_logprob(choice: ChoiceDelta) -> float:
    if not choice.logprobs:
        return 0.0
    return fmean([score.logprob for score in choice.logprobs])
