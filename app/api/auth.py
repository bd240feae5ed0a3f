"""This module checks bearer keys: `--api-key` to use the server, `--admin-key` to change it."""

from hashlib import sha256
from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.requests import Request

from app.errors import ApiError
from app.settings import Settings


def api_key_refusal(headers: Headers, settings: Settings) -> ApiError | None:
    """Return a 401 error if the request lacks a required key. The admin key is accepted too."""
    if settings.api_key is None:
        return None
    # All keys are always compared, so that the time taken does not tell which one matched.
    has_api_key = _bears(headers, settings.api_keys)
    has_admin_key = _bears(headers, [settings.admin_key] if settings.admin_key else [])
    if has_api_key or has_admin_key:
        return None
    return _unauthorized("API key", "--api-key")


async def require_admin(request: Request) -> None:
    """Refuse a request that lacks the admin key. Routes that change adapters depend on this."""
    settings: Settings = request.app.state.service.settings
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
    raise _unauthorized("admin key", "--admin-key")


def _bears(headers: Headers, keys: list[str]) -> bool:
    """Return whether the request carries one of these keys."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    # Digests are compared so that the time taken does not reveal the key's length either.
    sent = sha256(token.strip().encode()).digest()
    matches = [compare_digest(sent, sha256(key.encode()).digest()) for key in keys]
    return any(matches) and scheme.lower() == "bearer"


def _unauthorized(what: str, flag: str) -> ApiError:
    return ApiError(
        f"Missing or wrong {what}. Send 'Authorization: Bearer KEY' with the key given to {flag}.",
        status=401,
        code="invalid_api_key",
        headers={"WWW-Authenticate": "Bearer"},
    )
