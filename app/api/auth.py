"""This module checks bearer keys.

A tenant's key uses the server, `--api-key`'s also watches it, and `--admin-key`'s also changes it.
"""

from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.requests import Request

from app.api.state import service_of, tenant_of
from app.errors import ApiError
from app.serving.keyring import Keyring
from app.serving.tenant import OPERATOR, Tenant
from app.serving.tenants_file import key_digest
from app.settings import Settings


def authenticate(headers: Headers, settings: Settings, keyring: Keyring) -> Tenant | ApiError:
    """Return the owner of the request, or a 401 error if it lacks a required key."""
    if not needs_key(settings):
        return OPERATOR
    if tenant := keyring.owner(_bearer_key(headers)):
        return tenant
    if settings.tenants:
        return _unauthorized("API key", "your key")
    return _unauthorized("API key", "the key given to --api-key")


def needs_key(settings: Settings) -> bool:
    return settings.api_key is not None or settings.tenants is not None


async def require_operator(request: Request) -> None:
    """Refuse a tenant's key. Routes that tell of the whole server depend on this."""
    if tenant_of(request) is not OPERATOR:
        message = "A tenant's key cannot read this. Send the key given to --api-key or --admin-key."
        raise ApiError(message, status=403, code="operator_key_required")


async def require_admin(request: Request) -> None:
    """Refuse a request that lacks the admin key. Routes that change adapters depend on this."""
    if tenant_of(request) is not OPERATOR:
        message = "A tenant's key cannot change the server. Send the key given to --admin-key."
        raise ApiError(message, status=403, code="admin_key_required")
    settings = service_of(request).settings
    if settings.allow_runtime_lora_updating:
        # The middleware has already checked the API key, if there is one.
        return
    if settings.admin_key is None:
        message = (
            "Changing adapters over HTTP is off. Start the server with --admin-key, or with "
            "--allow-runtime-lora-updating."
        )
        raise ApiError(message, status=403, code="admin_key_not_set")
    if _bears(request.headers, [settings.admin_key]):
        return
    if _bears(request.headers, settings.api_keys):
        message = "The API key cannot change adapters. Send the key given to --admin-key."
        raise ApiError(message, status=403, code="admin_key_required")
    raise _unauthorized("admin key", "the key given to --admin-key")


def _bearer_key(headers: Headers) -> str:
    """Return the key that the request carries, or else empty text, which is nobody's key."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _bears(headers: Headers, keys: list[str]) -> bool:
    """Return whether the request carries one of these keys."""
    # Digests are compared so that the time taken does not reveal the key's length either.
    sent = key_digest(_bearer_key(headers))
    matches = [compare_digest(sent, key_digest(key)) for key in keys]
    return any(matches)


def _unauthorized(what: str, which: str) -> ApiError:
    return ApiError(
        f"Missing or wrong {what}. Send 'Authorization: Bearer KEY' with {which}.",
        status=401,
        code="invalid_api_key",
        headers={"WWW-Authenticate": "Bearer"},
    )
