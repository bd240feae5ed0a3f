"""This module serves GET /metrics."""

import asyncio

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from app.api.auth import require_operator
from app.api.state import service_of

router = APIRouter(tags=["operations"], dependencies=[Depends(require_operator)])


@router.get("/metrics", response_class=PlainTextResponse)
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
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
