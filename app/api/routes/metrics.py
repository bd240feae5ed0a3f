"""This module serves Prometheus text: every series, or only those that routers read."""

import asyncio

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.auth import require_operator
from app.api.state import service_of, tenant_of
from app.serving.service import Service
from app.serving.tenant import OPERATOR

METRICS_PATH = "/metrics"
ROUTER_METRICS_PATH = "/metrics/router"
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter(tags=["operations"], dependencies=[Depends(require_operator)])


@router.get(METRICS_PATH, response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Return every metric in Prometheus's text format."""
    service = service_of(request)
    service.metrics.gauges.read(service.engine, ready=service.lifecycle.state == "ready")
    router_series = _router_series(service)
    # With hundreds of models this takes longer than a step, and streams must not wait for it.
    text = await asyncio.to_thread(generate_latest, service.metrics.registry)
    service.metrics.forget_models(service.registry.knows)
    return Response(text + router_series, media_type=_MEDIA_TYPE)


@router.get(ROUTER_METRICS_PATH, response_class=PlainTextResponse)
async def router_metrics(request: Request) -> Response:
    """Return only the `vllm:` series, which inference routers read many times a second."""
    return Response(_router_series(service_of(request)), media_type=_MEDIA_TYPE)


def answer_routers_first(app: ASGIApp, service: Service) -> ASGIApp:
    """Answer routers' scrapes before `app`, whose routing costs several times what they do.

    The route above stays for the API's reference, and so that `app` words the refusals.
    """

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        is_scrape = scope.get("path") == ROUTER_METRICS_PATH and scope.get("method") == "GET"
        if is_scrape and tenant_of(Request(scope)) is OPERATOR:
            await Response(_router_series(service), media_type=_MEDIA_TYPE)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return answer


def _router_series(service: Service) -> bytes:
    series = service.metrics.gauges.for_routers
    return series.render(service.engine, service.admission.queued_by_adapter)
