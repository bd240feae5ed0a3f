"""Bearer keys: `--api-key` for using the server, `--admin-key` for changing its adapters."""

from hashlib import sha256
from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.requests import Request

from app.errors import ApiError
from app.settings import Settings


def api_key_refusal(headers: Headers, settings: Settings) -> ApiError | None:
    """The 401 for a request that may not use the server. The admin key opens this door too."""
    if settings.api_key is None:
        return None
    if _bears(headers, settings.api_key) | _bears(headers, settings.admin_key):
        return None
    return _unauthorized("API key", "--api-key")


async def require_admin(request: Request) -> None:
    """A dependency of the routes that change adapters."""
    settings: Settings = request.app.state.service.settings
    if settings.admin_key is None:
        message = "Changing adapters over HTTP is off. Start the server with --admin-key."
        raise ApiError(message, status=403, code="admin_key_not_set")
    if _bears(request.headers, settings.admin_key):
        return
    if _bears(request.headers, settings.api_key):
        message = "The API key cannot change adapters. Send the key given to --admin-key."
        raise ApiError(message, status=403, code="admin_key_required")
    raise _unauthorized("admin key", "--admin-key")


def _bears(headers: Headers, key: str | None) -> bool:
    if key is None:
        return False
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Comparing digests keeps the key's length out of the timing too.
    sent, expected = (sha256(text.encode()).digest() for text in (token.strip(), key))
    return compare_digest(sent, expected) and scheme.lower() == "bearer"


def _unauthorized(what: str, flag: str) -> ApiError:
    return ApiError(
        f"Missing or wrong {what}. Send 'Authorization: Bearer KEY' with the key given to {flag}.",
        status=401,
        code="invalid_api_key",
        headers={"WWW-Authenticate": "Bearer"},
    )
