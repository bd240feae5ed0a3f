"""This module serves Triton Inference Server's generate and generate_stream routes."""

from array import array

from fastapi import APIRouter, Request, Response

from adapters.identity import AdapterRef
from app.api.body import read_body
from app.api.envelope import batching, finite
from app.api.openapi import documented
from app.api.schemas.base import Json
from app.api.schemas.triton_server import GenerateBody
from app.api.state import service_of
from app.api.streams import Reply
from app.errors import ApiError
from app.generation import prompts
from app.generation.job import ChoiceDelta, GenerationJob, RequestHead
from app.generation.request import GenerationRequest
from app.generation.run import Run
from app.serving.preparation import prepare
from app.serving.service import Service

router = APIRouter(tags=["Triton"])

_BASE_MODELS = ("ensemble", "tensorrt_llm_bls")
_VERSION = "1"
_BODY = documented(GenerateBody)


@router.post("/v2/models/{name:path}/generate", openapi_extra=_BODY)
async def generate(request: Request, name: str) -> Response:
    """Continue a text. `name` may end in `/versions/1`."""
    body = await read_body(request, GenerateBody)
    if body.stream:
        raise ApiError("`stream` needs the route generate_stream.", param="stream")
    return _reply(service_of(request), name, body, stream=False)


@router.post("/v2/models/{name:path}/generate_stream", openapi_extra=_BODY)
async def generate_stream(request: Request, name: str) -> Response:
    """Continue a text, and stream the result as server-sent events."""
    body = await read_body(request, GenerateBody)
    return _reply(service_of(request), name, body, stream=True)


def _reply(service: Service, name: str, body: GenerateBody, *, stream: bool) -> Reply:
    name = name.removesuffix(f"/versions/{_VERSION}")
    model = service.registry.base_name if name in _BASE_MODELS else name
    head = RequestHead(model, body.lora, body.num_return_sequences, stream)
    return Reply(_Generate(service, name, body, head), head)


class _Generate:
    """This is the `Endpoint` for one Triton request."""

    end_of_stream = b""

    def __init__(self, service: Service, name: str, body: GenerateBody, head: RequestHead) -> None:
        self._service = service
        self._body = body
        self._request = GenerationRequest(
            head=head,
            prompt=body.text_input,
            prompt_field="text_input",
            add_special_tokens=True,
            params=body.sampling_params(),
            max_tokens=body.max_tokens,
            logprobs=0 if body.return_log_probs else None,
        )
        exclude = body.exclude_input_in_output
        if exclude is None:
            exclude = head.stream
        self._echo = "" if exclude else body.text_input
        self._totals = [0.0] * body.num_return_sequences
        self._common_fields: Json = {}
        if body.id:
            self._common_fields["id"] = body.id
        self._common_fields |= {
            "model_name": name,
            "model_version": _VERSION,
            "sequence_id": 0,
            "sequence_start": False,
            "sequence_end": False,
        }

    async def build_job(self, adapter: AdapterRef | None) -> GenerationJob:
        end = self._request.params.stop_token_ids
        tokenizer = await self._service.tokenizer_for(adapter)
        vocab_size = tokenizer.vocab_size(self._service.engine.info.vocab_size)
        prompts.check_token_ids(end, vocab_size, "end_id")
        return (await prepare(self._service, self._request, adapter)).job

    def whole(self, run: Run, choices: list[ChoiceDelta]) -> Json:
        """Return the whole response.

        As in Triton, an output is a list only if it has several values.
        """
        rows = [self._outputs(run, delta) for delta in choices]
        outputs = rows[0] if len(rows) == 1 else {key: [r[key] for r in rows] for key in rows[0]}
        return self._common_fields | outputs | {"batching": batching(run.summary)}

    def events(self, run: Run, deltas: list[ChoiceDelta]) -> list[Json]:
        events = [self._common_fields | self._outputs(run, delta) for delta in deltas]
        if run.done:
            events[-1]["batching"] = batching(run.summary)
        return events

    def _outputs(self, run: Run, delta: ChoiceDelta) -> Json:
        outputs: Json = {
            "sequence_index": delta.index,
            "text_output": (self._echo if delta.first else "") + delta.text,
            "seed": run.seeds[delta.index],
        }
        if self._body.return_log_probs:
            logprobs = array("d", (finite(score.logprob) for score in delta.logprobs))
            self._totals[delta.index] += sum(logprobs)
            outputs |= {"output_log_probs": logprobs, "cum_log_probs": self._totals[delta.index]}
        return outputs
