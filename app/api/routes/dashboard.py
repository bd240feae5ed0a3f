"""This module serves the data that the dashboard polls. `pages` serves the page itself."""

import time
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from app.api.auth import needs_key, require_operator
from app.api.state import service_of
from app.observability.remedies import REMEDIES
from app.serving.diagnosis import describe_activity, find_limits
from app.serving.model_table import ModelTable, View

router = APIRouter(include_in_schema=False, dependencies=[Depends(require_operator)])


@router.get("/dashboard/data")
async def data(request: Request) -> Response:
    """Return the present state, the forward passes after the first `after`, and a page of models.

    `search`, `show`, `sort` and `page` choose the models. A value that makes no sense is ignored.
    """
    service, table, query = service_of(request), _table_of(request), request.query_params
    view = View(query.get("search", ""), query.get("show", ""), query.get("sort", ""))
    models = await table.page(view, _number(query.get("page", "")))
    activity = await describe_activity(service)
    admission, passes, tiers = service.admission, service.metrics.passes, table.tiers()
    now = time.monotonic()
    steps = passes.after(_number(query.get("after", "")))
    state: dict[str, Any] = {
        "model": service.registry.base_name,
        "status": service.lifecycle.state,
        "needs_key": needs_key(service.settings),
        "engine": service.engine.info,
        "load": service.engine.load,
        "activity": activity,
        "limits": find_limits(service, tiers["device"]["count"]),
        "limit_names": {reason: remedy.limit for reason, remedy in REMEDIES.items()},
        "queued": admission.waiting,
        "in_flight": admission.in_flight,
        "max_queue": admission.max_queue,
        "passes": {
            "latest": passes.latest(),
            "age": None if passes.last_at is None else now - passes.last_at,
            "ratio_since_start": passes.requests / passes.count if passes.count else None,
            "tokens_per_second": passes.tokens_per_second(),
        },
        "models": models,
        "tiers": tiers,
        "step_count": passes.count,
        "steps": [(round(now - at, 4), step) for at, step in steps],
    }
    headers = {"Cache-Control": "no-store"}
    return Response(msgspec.json.encode(state), media_type="application/json", headers=headers)


def _table_of(request: Request) -> ModelTable:
    """Return the server's one table, which is made when the dashboard is first opened."""
    state = request.app.state
    if not hasattr(state, "model_table"):
        state.model_table = ModelTable(service_of(request))
    table: ModelTable = state.model_table
    return table


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 20 else 0
