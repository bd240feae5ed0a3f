"""This module serves Prometheus text: every series, or only those that routers read."""

import asyncio

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from app.api.auth import require_operator
from app.api.state import service_of

METRICS_PATH = "/metrics"
ROUTER_METRICS_PATH = "/metrics/router"
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter(tags=["operations"], dependencies=[Depends(require_operator)])


@router.get(METRICS_PATH, response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Return every metric in Prometheus's text format."""
    service = service_of(request)
    service.metrics.gauges.read(
        service.engine,
        service.admission.queued_by_adapter,
        ready=service.lifecycle.state == "ready",
    )
    # With hundreds of models this takes longer than a step, and streams must not wait for it.
    text = await asyncio.to_thread(generate_latest, service.metrics.registry)
    service.metrics.forget_models(service.registry.knows)
    return Response(text, media_type=_MEDIA_TYPE)


@router.get(ROUTER_METRICS_PATH, response_class=PlainTextResponse)
async def router_metrics(request: Request) -> Response:
    """Return only the `vllm:` series, which inference routers read many times a second."""
    service = service_of(request)
    series = service.metrics.gauges.for_routers
    series.read(service.engine, service.admission.queued_by_adapter)
    return Response(generate_latest(series), media_type=_MEDIA_TYPE)
