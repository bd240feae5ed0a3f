"""This module serves POST /v1/chat/completions."""

from functools import partial

from fastapi import APIRouter, Request, Response

from adapters.identity import AdapterRef
from app.api.body import read_body
from app.api.call_ids import new_call_id
from app.api.chat_input import generation_request
from app.api.envelope import DONE, Envelope
from app.api.openapi import documented
from app.api.schemas.base import Json
from app.api.schemas.chat import ChatBody
from app.api.state import service_of
from app.api.streams import Reply
from app.errors import ApiError
from app.generation.chat.parts import Part
from app.generation.chat.reply import ReplyParser
from app.generation.job import ChoiceDelta, GenerationJob, RequestHead
from app.generation.run import Run
from app.generation.threads import is_large_request, offload
from app.serving.preparation import prepare
from app.serving.service import Service

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def create_chat_completion(request: Request) -> Response:
    """Write the next message of a conversation."""
    body = await read_body(request, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    head = RequestHead(body.model, body.chosen_lora, body.n, body.stream)
    return Reply(_Chat(service_of(request), body, head), head)


class _Chat:
    """This is the `Endpoint` for one chat request."""

    end_of_stream = DONE

    def __init__(self, service: Service, body: ChatBody, head: RequestHead) -> None:
        self._service = service
        self._body = body
        self._head = head
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope(service, body, "chatcmpl", kind)
        self._parsers: list[ReplyParser] = []
        self._prompt_text: str | None = None
        self._separates = bool(service.settings.reasoning_parser) or not body.include_reasoning
        self._shows_reasoning = body.include_reasoning
        # The tokens that log-probabilities name would spell out the reasoning.
        self._shows_logprobs = body.logprobs and body.include_reasoning
        last = body.messages[-1]
        self._echo = last.text if body.echo and last.role == "assistant" else ""

    async def build_job(self, adapter: AdapterRef | None) -> GenerationJob:
        body = self._body
        translate = partial(
            generation_request, body, self._head, separate_reasoning=self._separates
        )
        heavy = is_large_request() or body.grammar_field is not None
        request = await offload(translate, when=heavy)
        prepared = await prepare(self._service, request, adapter)
        self._parsers = prepared.parsers
        self._envelope.tokenizer = prepared.job.tokenizer
        self._prompt_text = prepared.prompt if body.return_prompt_text else None
        if self._separates:
            self._envelope.count_reasoning(self._parsers)
        return prepared.job

    def whole(self, run: Run, choices: list[ChoiceDelta]) -> Json:
        shown = []
        for delta in choices:
            choice, news = self._choice(run, delta)
            calls = news.get("tool_calls", [])
            for call in calls:
                del call["index"]
            content = self._echo + news.pop("content", "")
            message: Json = {"role": "assistant", "content": content, "refusal": None}
            if calls and not content:
                message["content"] = None
            if self._separates and self._shows_reasoning:
                message |= {"reasoning": None, "reasoning_content": None}
            shown.append(choice | {"message": message | news})
        return self._envelope.whole(run, shown) | self._prompt_fields(run, choices[0])

    def events(self, run: Run, deltas: list[ChoiceDelta]) -> list[Json]:
        shown = []
        for delta in deltas:
            if delta.first:
                shown.append(self._opening(run, delta.index))
            choice, news = self._choice(run, delta)
            choice["delta"] = news
            shown.append(choice)
        chunks = self._envelope.chunks(run, shown)
        if deltas and deltas[0].first:
            chunks[0] |= self._prompt_fields(run, deltas[0])
        return chunks

    def _opening(self, run: Run, index: int) -> Json:
        """Return a choice's first chunk. SDKs that add up chunks count its fields twice."""
        choice = self._envelope.choice(run, ChoiceDelta(index, first=True))
        may_call = self._body.tools and self._body.tool_choice != "none"
        content = self._echo or (None if may_call else "")
        return choice | {"delta": {"role": "assistant", "content": content}}

    def _choice(self, run: Run, delta: ChoiceDelta) -> tuple[Json, Json]:
        """Return a choice's common fields, and the fields of its message that the delta adds."""
        choice = self._envelope.choice(run, delta)
        if self._shows_logprobs:
            # This is a generator, so that each entry is made only as it is written.
            entries = (
                self._envelope.logprob_entry(token, score)
                for token, score in zip(delta.tokens, delta.logprobs, strict=True)
            )
            choice["logprobs"] = {"content": entries, "refusal": None}
        parser = self._parsers[delta.index]
        news = self._message_fields(parser, parser.push(delta))
        if delta.finish_reason == "stop" and parser.call_count:
            choice["finish_reason"] = "tool_calls"
        return choice, news

    def _message_fields(self, parser: ReplyParser, parts: list[Part]) -> Json:
        fields: Json = {}
        for part in parts:
            if part.kind == "content":
                fields["content"] = fields.get("content", "") + part.text
            elif part.kind == "reasoning":
                if self._shows_reasoning:
                    fields["reasoning"] = fields["reasoning_content"] = part.text
            elif part.kind == "call":
                function = {"name": part.text, "arguments": ""}
                call = {"id": new_call_id(), "type": "function", "function": function}
                fields.setdefault("tool_calls", []).append(call)
            else:
                fields["tool_calls"][-1]["function"]["arguments"] += part.text
        if "tool_calls" in fields:
            calls = fields["tool_calls"]
            for index, call in enumerate(calls, parser.call_count - len(calls)):
                call["index"] = index
        return fields

    def _prompt_fields(self, run: Run, first: ChoiceDelta) -> Json:
        fields = self._envelope.prompt_logprobs(run, first)
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = list(run.job.prompts[0])
        if self._prompt_text is not None:
            fields["prompt_text"] = self._prompt_text
        return fields
