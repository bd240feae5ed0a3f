"""This module serves POST /v1/responses, which stores nothing."""

from array import array
from functools import partial

from fastapi import APIRouter, Request, Response

from adapters.identity import AdapterRef
from app.api.body import read_body
from app.api.envelope import Envelope
from app.api.openapi import documented
from app.api.responses.logprobs import TextLogprobs
from app.api.responses.output import Output
from app.api.responses.request import generation_request
from app.api.responses.resource import Resource
from app.api.schemas.base import Json
from app.api.schemas.response_input import SEND_THE_HISTORY
from app.api.schemas.responses import ResponseBody
from app.api.state import service_of
from app.api.streams import NamedEventReply
from app.errors import ApiError
from app.generation.job import ChoiceDelta, GenerationJob
from app.generation.request import GenerationRequest
from app.generation.run import Run
from app.generation.threads import is_large_request, offload
from app.serving.preparation import prepare
from app.serving.service import Service

router = APIRouter(tags=["OpenAI"])


@router.post("/v1/responses", openapi_extra=documented(ResponseBody))
async def create_response(request: Request) -> Response:
    """Write the next turn of a conversation, as items of reasoning, text and tool calls."""
    body = await read_body(request, ResponseBody)
    heavy = is_large_request() or body.grammar_field is not None
    neutral = await offload(partial(generation_request, body), when=heavy)
    return NamedEventReply(_Response(service_of(request), body, neutral), neutral.head)


@router.api_route("/v1/responses/{id}", methods=["GET", "DELETE"], include_in_schema=False)
@router.get("/v1/responses/{id}/input_items", include_in_schema=False)
@router.post("/v1/responses/{id}/cancel", include_in_schema=False)
@router.post("/v1/conversations", include_in_schema=False)
async def refuse_stored_state() -> Response:
    message = f"There are no stored responses or conversations. {SEND_THE_HISTORY}"
    raise ApiError(message, status=404, code="not_stored")


class _Response:
    """This is the `NamedEventEndpoint` for one request."""

    end_of_stream = b""

    _resource: Resource
    _output: Output

    def __init__(self, service: Service, body: ResponseBody, request: GenerationRequest) -> None:
        self._service = service
        self._body = body
        self._request = request
        self._token_ids = array("q") if body.return_token_ids else None
        self._sequence_number = 0

    async def build_job(self, adapter: AdapterRef | None) -> GenerationJob:
        service, body = self._service, self._body
        prepared = await prepare(service, self._request, adapter)
        logprobs = None
        if body.wants_logprobs:
            envelope = Envelope(service, body, "resp", "response")
            envelope.tokenizer = prepared.job.tokenizer
            logprobs = TextLogprobs(envelope.logprob_entry, prepared.job.hidden)
        self._resource = Resource(body, adapter.name if adapter else service.registry.base_name)
        self._output = Output(body, prepared.parsers[0], logprobs)
        return prepared.job

    def whole(self, run: Run, choices: list[ChoiceDelta]) -> Json:
        self._push(choices)
        return self._finished(run)

    def events(self, run: Run, deltas: list[ChoiceDelta]) -> list[Json]:
        events = self._push(deltas)
        if run.done:
            kind = f"response.{self._output.status}"
            events.append({"type": kind, "response": self._finished(run)})
        return self._numbered(events)

    def failure_events(self, error: Json) -> list[Json]:
        self._output.abandon()
        # OpenAI's type for this event has the error's fields, but its SDK raises only for `error`.
        reported = error | {"type": "error", "error": error}
        failed = {"type": "response.failed", "response": self._resource.failed(self._output, error)}
        return self._numbered([reported, failed])

    def _push(self, deltas: list[ChoiceDelta]) -> list[Json]:
        events = []
        for delta in deltas:
            events += self._output.push(delta)
            if self._token_ids is not None:
                self._token_ids += delta.tokens
        return events

    def _finished(self, run: Run) -> Json:
        response = self._resource.finished(run, self._output)
        if self._token_ids is not None:
            response |= {"prompt_token_ids": run.job.prompts[0], "token_ids": self._token_ids}
        return response

    def _numbered(self, events: list[Json]) -> list[Json]:
        """Number the events. The first call also adds the two that open every stream."""
        if self._sequence_number == 0:
            started = self._resource.started()
            kinds = ("response.created", "response.in_progress")
            events = [{"type": kind, "response": started} for kind in kinds] + events
        for event in events:
            event["sequence_number"] = self._sequence_number
            self._sequence_number += 1
        return events
