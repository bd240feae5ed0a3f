"""These routes list, load and unload adapters."""

from typing import Literal

from fastapi import APIRouter, Depends
from msgspec import Struct
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.identity import AdapterInfo, Tier
from adapters.sources.folders import printable
from app.api.auth import require_admin
from app.api.body import read_body
from app.api.openapi import documented
from app.api.state import service_of, tenant_of
from app.api.streams import json_response
from app.errors import ApiError
from app.serving.entry import EntryState, RegistryEntry
from app.serving.names import MAX_NAME
from app.serving.service import Service
from app.serving.tenant import OPERATOR
from app.serving.wall import visible_entries

router = APIRouter(tags=["adapters"])
_ADMIN = [Depends(require_admin)]


class _NamedBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    lora_name: str = Field(min_length=1, max_length=MAX_NAME)


class UnloadBody(_NamedBody):
    lora_int_id: int | None = Field(None, description="Has no effect: the name decides.")


class LoadBody(_NamedBody):
    lora_path: str = Field(
        min_length=1,
        max_length=4096,
        description="A folder under an --adapters folder: its whole path, or relative to that one. "
        "With --allow-runtime-lora-updating and no --adapters, any folder or Hub id.",
    )
    load_inplace: bool | None = Field(None, description="Replace what the name stands for now.")
    pinned: bool | None = Field(None, description="Never evict it. Left out, a pin stays as it is.")
    is_3d_lora_weight: bool | None = Field(
        None, description="Has no effect: the adapter's files tell their own layout."
    )


class AdapterCard(Struct):
    """A card is what these routes report about one adapter."""

    name: str
    status: Literal["ready", "unread", "unusable", "unloaded"]
    pinned: bool
    in_flight: int
    tier: Tier | None = None
    bytes: int | None = None
    ranks: tuple[int, ...] | None = None
    digest: str | None = None
    format: str | None = None
    error: str | None = None


@router.get("/v1/adapters")
async def list_adapters(request: Request) -> Response:
    """List each adapter's tier, size, ranks, digest and running requests, or why it is unusable."""
    service, tenant = service_of(request), tenant_of(request)
    entries = await visible_entries(service.registry, tenant)
    names = sorted(name for name, entry in entries.items() if not entry.missing)
    cards = [adapter_card(service, name, entries[name]) for name in names]
    if tenant is not OPERATOR:
        # Other tenants' requests for a shared adapter are left out.
        for card in cards:
            card.in_flight = service.admission.in_flight_for(tenant, card.name)
    return json_response({"object": "list", "data": cards})


@router.post("/v1/load_lora_adapter", dependencies=_ADMIN, openapi_extra=documented(LoadBody))
async def load_adapter(request: Request) -> Response:
    """Read and check a folder now, and serve it under this name on this replica."""
    body = await read_body(request, LoadBody)
    return await _load(service_of(request), body, inplace=bool(body.load_inplace))


@router.post("/load_lora_adapter", dependencies=_ADMIN, openapi_extra=documented(LoadBody))
async def replace_adapter(request: Request) -> Response:
    """Do the same, but `load_inplace` defaults to true. prime-rl replaces one name at each step."""
    body = await read_body(request, LoadBody)
    return await _load(service_of(request), body, inplace=body.load_inplace is not False)


async def _load(service: Service, body: LoadBody, *, inplace: bool) -> Response:
    try:
        entry = await service.registry.load(
            body.lora_name, body.lora_path, inplace=inplace, pinned=body.pinned
        )
    except AdapterUnavailableError:
        raise
    except AdapterError as error:
        raise ApiError(str(error), code="invalid_adapter") from None
    return json_response(adapter_card(service, body.lora_name, entry))


@router.post("/v1/unload_lora_adapter", dependencies=_ADMIN, openapi_extra=documented(UnloadBody))
async def unload_adapter(request: Request) -> Response:
    """Stop serving a name on this replica. Its running requests finish."""
    service, body = service_of(request), await read_body(request, UnloadBody)
    await service.registry.unload(body.lora_name)
    return json_response(
        adapter_card(service, body.lora_name, RegistryEntry(state=EntryState.UNLOADED))
    )


def adapter_card(service: Service, name: str, entry: RegistryEntry) -> AdapterCard:
    card = AdapterCard(printable(name), "unread", entry.pinned, service.registry.in_flight[name])
    resident = service.engine.residents.get(entry.ref.version) if entry.ref else None
    if entry.unloaded:
        card.status = "unloaded"
    elif entry.error and not resident:
        card.status, card.error = "unusable", entry.error.encode(errors="backslashreplace").decode()
    elif resident:
        card.tier, card.bytes = resident.tier, resident.nbytes
        _mark_ready(card, resident.info)
    elif entry.info:
        card.tier = "disk"
        _mark_ready(card, entry.info)
    return card


def _mark_ready(card: AdapterCard, info: AdapterInfo) -> None:
    card.status = "ready"
    card.ranks, card.digest, card.format = info.ranks, info.digest, info.format
