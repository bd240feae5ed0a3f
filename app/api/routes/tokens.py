"""This module serves POST /tokenize and /detokenize."""

from functools import partial

from fastapi import APIRouter, Request, Response

from adapters.identity import AdapterRef
from app.api import limits
from app.api.body import read_body
from app.api.chat_input import chat_input
from app.api.disconnect import unless_client_leaves
from app.api.openapi import documented
from app.api.schemas.base import Addressed
from app.api.schemas.tokens import DetokenizeBody, TokenizeBody
from app.api.state import service_of, tenant_of
from app.api.streams import json_response
from app.errors import ApiError
from app.generation import prompts
from app.generation.detokenizer import Detokenizer
from app.generation.threads import offload
from app.serving.chat_prompt import prompt_writer
from app.serving.service import Service
from app.serving.wall import resolve_adapter

router = APIRouter(tags=["Tokens"])


@router.post("/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(request: Request) -> Response:
    """Return the token ids that a generating route would make of a prompt or a conversation."""
    service, body = service_of(request), await read_body(request, TokenizeBody)
    adapter = await _adapter(request, body)
    tokenizer = await service.tokenizer_for(adapter)
    if body.prompt is None:
        text = await unless_client_leaves(request, _chat_prompt(service, body, adapter))
        param = "messages"
    else:
        text, param = body.prompt, "prompt"

    def answer() -> Response:
        special, limit = body.adds_special_tokens, _limit(service)
        tokens = prompts.encode(tokenizer, text, add_special_tokens=special, limit=limit)
        if tokens is None or len(tokens) > limit:
            raise ApiError(
                f"`{param}` is over the limit of {limit} tokens or "
                f"{prompts.max_characters(limit)} characters. Split it.",
                param=param,
            )
        names = list(map(tokenizer.token_name, tokens)) if body.return_token_strs else None
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": service.engine.info.max_model_len,
                "tokens": tokens,
                "token_strs": names,
            }
        )

    return await offload(answer)


@router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """Return the text of some token ids, special tokens included."""
    service, body = service_of(request), await read_body(request, DetokenizeBody)
    tokenizer = await service.tokenizer_for(await _adapter(request, body))
    if len(body.tokens) > _limit(service):
        raise _too_long("tokens", _limit(service))

    def answer() -> Response:
        vocab_size = tokenizer.vocab_size(service.engine.info.vocab_size)
        prompts.check_token_ids(body.tokens, vocab_size, "tokens")
        detokenizer = Detokenizer(tokenizer, hidden=frozenset())
        return json_response({"prompt": "".join([detokenizer.push(t) for t in body.tokens])})

    return await offload(answer)


async def _adapter(request: Request, body: Addressed) -> AdapterRef | None:
    registry = service_of(request).registry
    return await resolve_adapter(registry, tenant_of(request), body.model, body.chosen_lora)


async def _chat_prompt(service: Service, body: TokenizeBody, adapter: AdapterRef | None) -> str:
    chat = await offload(partial(chat_input, body, body.tools))
    writer = await prompt_writer(service, adapter, chat)
    return await writer.write(chat)


def _limit(service: Service) -> int:
    return max(limits.TOKENIZE_TOKENS, service.engine.info.max_model_len)


def _too_long(param: str, limit: int) -> ApiError:
    return ApiError(f"`{param}` is over the limit of {limit} tokens. Split it.", param=param)
