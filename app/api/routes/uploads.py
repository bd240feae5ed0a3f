"""These routes upload and delete adapters."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources.uploads import NameTakenError
from app.api.auth import require_admin
from app.api.multipart import FIELD, least_file_bytes, read_files
from app.api.routes.adapters import adapter_card
from app.api.state import service_of, tenant_of
from app.api.streams import json_response
from app.errors import ApiError
from app.serving.names import not_found
from app.serving.tenant import OPERATOR
from app.serving.uploads import Uploads

router = APIRouter(tags=["adapters"])

_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_SCHEMA = {"type": "object", "required": [FIELD], "properties": {FIELD: _FILES}}
_BODY = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _SCHEMA}}}}


@router.put("/v1/adapters/{name:path}", openapi_extra=_BODY)
async def upload_adapter(name: str, request: Request) -> Response:
    """Store the files of a PEFT folder, check them, and serve them under this name."""
    uploads = await _authorize(request, name)
    pieces = read_files(request)
    try:
        entry = await uploads.put(tenant_of(request), name, pieces, least_file_bytes(request))
    except AdapterUnavailableError:
        raise
    except NameTakenError as error:
        raise ApiError(str(error), status=409, param="name", code="name_taken") from None
    except AdapterError as error:
        raise ApiError(str(error), param=FIELD, code="invalid_adapter") from None
    return json_response(adapter_card(service_of(request), name, entry))


@router.delete("/v1/adapters/{name:path}")
async def delete_adapter(name: str, request: Request) -> Response:
    """Delete an uploaded adapter. Its running requests finish."""
    tenant = tenant_of(request)
    if not tenant.sees(name):
        raise not_found(name, "name")
    uploads = await _authorize(request, name)
    await uploads.delete(tenant, name)
    return json_response({"name": name, "deleted": True})


async def _authorize(request: Request, name: str) -> Uploads:
    """Refuse a caller who may not change this name. No answer depends on whether it exists."""
    uploads, tenant = service_of(request).uploads, tenant_of(request)
    if uploads is None:
        message = "Uploads are off. Start the server with --upload-dir DIR."
        raise ApiError(message, status=403, code="uploads_off")
    if tenant is OPERATOR:
        await require_admin(request)
    elif not tenant.upload:
        raise _forbidden("Your key may not upload or delete adapters. It needs `upload = true`.")
    elif not name.startswith(f"{tenant.name}/"):
        raise _forbidden(f"Your key may change only names that begin with '{tenant.name}/'.")
    return uploads


def _forbidden(message: str) -> ApiError:
    return ApiError(message, status=403, code="upload_not_allowed")
