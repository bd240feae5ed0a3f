"""This module serves GET /v1/models, which lists the base model and every adapter."""

import time

from fastapi import APIRouter, Request, Response

from app.api.schemas.base import Json
from app.api.state import service_of, tenant_of
from app.api.streams import json_response
from app.serving.service import Service
from app.serving.wall import resolve_adapter, visible_names

router = APIRouter(tags=["OpenAI"])

_STARTED = int(time.time())


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """List the base model first, under each of its names, and then the adapters."""
    service = service_of(request)
    names = [*service.registry.base_names, *visible_names(service.registry, tenant_of(request))]
    cards = [_card(service, name) for name in names]
    return json_response({"object": "list", "data": cards})


@router.get("/v1/models/{model:path}")
async def retrieve_model(request: Request, model: str) -> Response:
    """Describe one model. Its id may hold slashes."""
    if not model:
        return await list_models(request)
    service = service_of(request)
    adapter = await resolve_adapter(service.registry, tenant_of(request), model, None)
    return json_response(_card(service, adapter.name if adapter else model))


def _card(service: Service, name: str) -> Json:
    registry = service.registry
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "loraplex",
        "parent": None if name in registry.base_names else registry.base_name,
        "max_model_len": service.engine.info.max_model_len,
    }
