"""This module serves POST /classify, for adapters with a classifier or reward head."""

import secrets
import time
from functools import partial

from fastapi import APIRouter, Request, Response

from adapters.identity import AdapterRef
from app.api.body import read_body
from app.api.chat_input import chat_input
from app.api.envelope import batching, usage
from app.api.openapi import documented
from app.api.schemas.base import Json
from app.api.schemas.classify import ClassifyBody
from app.api.state import service_of
from app.api.streams import Reply
from app.generation import job_builder
from app.generation.classification import classification_job, probabilities
from app.generation.features import require_feature
from app.generation.job import ChoiceDelta, GenerationJob, RequestHead
from app.generation.prompts import Prompt
from app.generation.run import Run
from app.generation.threads import offload
from app.generation.tokenizer import Tokenizer
from app.generation.truncation import Truncation
from app.serving.chat_prompt import prompt_writer
from app.serving.service import Service

router = APIRouter(tags=["Classification"])


@router.post("/classify", openapi_extra=documented(ClassifyBody))
async def classify(request: Request) -> Response:
    """Score texts, or a conversation, with an adapter's classifier or reward head."""
    service, body = service_of(request), await read_body(request, ClassifyBody)
    require_feature(service.engine.info, "classify", "model", called="A classifier head")
    head = RequestHead(body.model, body.chosen_lora, max(len(body.inputs), 1), stream=False)
    return Reply(_Classification(service, body), head)


class _Classification:
    """This is the `Endpoint` for one request to classify. It is never streamed."""

    end_of_stream = b""

    def __init__(self, service: Service, body: ClassifyBody) -> None:
        self._service = service
        self._body = body

    async def build_job(self, adapter: AdapterRef | None) -> GenerationJob:
        body, inputs = self._body, self._body.inputs
        if body.messages:
            chat = await offload(partial(chat_input, body, body.tools))
            writer = await prompt_writer(self._service, adapter, chat)
            inputs = [await writer.write(chat)]
        tokenizer = await self._service.tokenizer_for(adapter)
        return await offload(partial(self._build_job, tokenizer, adapter, inputs))

    def whole(self, run: Run, choices: list[ChoiceDelta]) -> Json:
        return {
            "id": f"classify-{secrets.token_hex(12)}",
            "object": "list",
            "created": int(time.time()),
            "model": run.model,
            "data": [self._result(delta) for delta in choices],
            "usage": usage(run),
            "batching": batching(run.summary),
        }

    def events(self, run: Run, deltas: list[ChoiceDelta]) -> list[Json]:
        return [self.whole(run, deltas)]

    def _build_job(
        self, tokenizer: Tokenizer, adapter: AdapterRef | None, inputs: list[Prompt]
    ) -> GenerationJob:
        service, body, kept = self._service, self._body, self._body.truncate_prompt_tokens
        prompts = [
            job_builder.tokenize(
                tokenizer,
                service.engine.info,
                prompt,
                max_tokens=0,
                add_special_tokens=body.adds_special_tokens,
                param="messages" if body.messages else "input",
                truncation=Truncation(kept, body.truncation_side) if kept else None,
            )
            for prompt in inputs
        ]
        return classification_job(
            tokenizer, adapter, prompts, cache_salt=body.cache_salt, priority=body.priority
        )

    def _result(self, delta: ChoiceDelta) -> Json:
        logits = delta.class_logits
        return {
            "index": delta.index,
            "label": f"LABEL_{logits.index(max(logits))}",
            "probs": probabilities(logits) if self._body.use_activation else logits,
            "num_classes": len(logits),
        }
