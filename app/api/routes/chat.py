"""This module serves POST /v1/chat/completions."""

import asyncio
import secrets
import string
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from adapters.identity import AdapterRef
from app.api.body import read_body
from app.api.chat_input import chat_input, tool_choice
from app.api.envelope import DONE, Envelope, finite
from app.api.openapi import documented
from app.api.schemas.base import Json
from app.api.schemas.chat import ChatBody
from app.api.state import service_of
from app.api.streams import Reply
from app.errors import ApiError
from app.generation import job_builder
from app.generation.chat.calls import CallParser, CallPart, Parsed
from app.generation.chat.conversation import CallRules, call_rules, render_job
from app.generation.chat.rendering import render_if_cheap
from app.generation.chat.templates import ChatTemplate, choose_template
from app.generation.job import ChoiceDelta, GenerationJob, RequestHead
from app.generation.json_schema import json_grammar
from app.generation.run import Run
from app.generation.threads import offload
from app.sandbox.messages import PackedRenderJob
from app.serving.service import Service

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def create_chat_completion(request: Request) -> Response:
    """Write the next message of a conversation."""
    body = await read_body(request, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    head = RequestHead(body.model, body.lora, body.n, body.stream)
    return Reply(_Chat(service_of(request), body), head)


class _Chat:
    """This is the `Endpoint` for one chat request."""

    end_of_stream = DONE

    def __init__(self, service: Service, body: ChatBody) -> None:
        self._service = service
        self._body = body
        self._params = body.sampling_params()
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope(service, body, "chatcmpl", kind)
        self._parsers: list[CallParser] = []

    async def build_job(self, adapter: AdapterRef | None) -> GenerationJob:
        prepared = await offload(partial(self._prepare, adapter))
        if isinstance(prepared, GenerationJob):
            return prepared
        template, rules, job = prepared
        prompt = await self._render_in_sandbox(job, rules)
        long = job_builder.is_long(self._params, [prompt])
        return await offload(partial(self._build_job, adapter, template, rules, prompt), when=long)

    def whole(self, run: Run, choices: list[ChoiceDelta]) -> Json:
        shown = []
        for delta in choices:
            choice, parsed = self._choice(run, delta)
            message: Json = {"role": "assistant", "content": parsed.content, "refusal": None}
            if parsed.calls:
                message["content"] = parsed.content or None
                message["tool_calls"] = [_call(part) for part in parsed.calls]
            shown.append(choice | {"message": message})
        return self._envelope.whole(run, shown) | self._prompt_ids(run)

    def events(self, run: Run, deltas: list[ChoiceDelta]) -> list[Json]:
        shown = []
        for delta in deltas:
            if delta.first:
                # The role gets a chunk of its own, because SDKs that add up chunks count the first
                # chunk's fields twice.
                choice = self._envelope.choice(run, ChoiceDelta(delta.index, first=True))
                content = None if self._parsers else ""
                shown.append(choice | {"delta": {"role": "assistant", "content": content}})
            choice, parsed = self._choice(run, delta)
            news: Json = {"content": parsed.content} if parsed.content else {}
            if parsed.calls:
                news["tool_calls"] = [_call(part) | {"index": part.index} for part in parsed.calls]
            shown.append(choice | {"delta": news})
        chunks = self._envelope.chunks(run, shown)
        if deltas and deltas[0].first:
            chunks[0] |= self._prompt_ids(run)
        return chunks

    def _prepare(
        self, adapter: AdapterRef | None
    ) -> GenerationJob | tuple[ChatTemplate, CallRules | None, PackedRenderJob]:
        """Return the job, or what it will be built from once the sandbox has written the prompt."""
        body, tokenizer = self._body, self._service.tokenizer
        tools = [] if body.tool_choice == "none" else body.tools
        template = choose_template(tokenizer, adapter, tools=bool(tools))
        choice, schema = tool_choice(body), body.response_format.required_schema
        rules = call_rules(tokenizer, template, choice, schema) if choice else None
        job = render_job(tokenizer, template, chat_input(body, tools))
        prompt = render_if_cheap(tokenizer, job)
        if prompt is None:
            return template, rules, job.pack()
        return self._build_job(adapter, template, rules, prompt)

    async def _render_in_sandbox(self, job: PackedRenderJob, rules: CallRules | None) -> str:
        """Return the prompt. Another worker checks the tools' grammar meanwhile, to save time."""
        sandbox = self._service.sandbox
        if rules is None or rules.grammar is None or rules.grammar.plain:
            return await sandbox.render(job)
        checking = asyncio.create_task(sandbox.check(rules.grammar))
        try:
            prompt = await sandbox.render(job)
            await checking
        finally:
            checking.cancel()
        return prompt

    def _build_job(
        self,
        adapter: AdapterRef | None,
        template: ChatTemplate,
        rules: CallRules | None,
        prompt: str,
    ) -> GenerationJob:
        service, body, tokenizer = self._service, self._body, self._service.tokenizer
        schema = body.response_format.required_schema
        limit = body.max_completion_tokens or body.max_tokens
        tokens = job_builder.tokenize(
            service.tokenizer,
            service.engine.info,
            prompt,
            limit or 1,
            add_special_tokens=body.add_special_tokens,
            param="messages",
        )
        grammar = None
        if rules:
            grammar = rules.grammar
        elif schema is not None:
            grammar = json_grammar(schema)
        job = job_builder.build_job(
            service.tokenizer,
            service.engine.info,
            self._params,
            adapter,
            [tokens],
            max_tokens=limit or service.engine.info.max_model_len - len(tokens),
            choices=body.n,
            logprobs=body.top_logprobs if body.logprobs else None,
            grammar=grammar,
            end_token=template.end_token,
        )
        hidden = job.hidden
        self._parsers = []
        if rules:
            self._parsers = [CallParser(rules.form, rules.names) for _ in range(body.n)]
            tags = (rules.form.opening, rules.form.closing)
            hidden -= {tokenizer.added_tokens.get(tag) for tag in tags}
        return replace(job, hidden=hidden, continues_prompt=body.continue_final_message)

    def _choice(self, run: Run, delta: ChoiceDelta) -> tuple[Json, Parsed]:
        """Return a choice's common fields, and its text split into content and tool calls."""
        choice = self._envelope.choice(run, delta)
        if self._body.logprobs:
            # This is a generator, so that each entry is made only as it is written.
            entries = (
                self._entry(token, score.logprob)
                | {"top_logprobs": [self._entry(*pair) for pair in score.top]}
                for token, score in zip(delta.tokens, delta.logprobs, strict=True)
            )
            choice["logprobs"] = {"content": entries, "refusal": None}
        if not self._parsers:
            return choice, Parsed(delta.text)
        parser = self._parsers[delta.index]
        parsed = parser.push(delta.text, last=delta.finish_reason is not None)
        if parser.count and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice, parsed

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._envelope.token_label(token),
            "logprob": finite(logprob),
            "bytes": list(self._service.tokenizer.token_bytes(token)),
        }

    def _prompt_ids(self, run: Run) -> Json:
        wanted = self._body.return_token_ids
        return {"prompt_token_ids": list(run.job.prompts[0])} if wanted else {}


def _call(part: CallPart) -> Json:
    if part.name is None:
        return {"function": {"arguments": part.arguments}}
    # Mistral's template accepts a past call only if its id is nine letters and digits.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": call_id, "type": "function", "function": function}
