"""This module reports every failure as `{"error": {"message", "type", "param", "code"}}`."""

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from adapters.errors import AdapterError, AdapterUnavailableError, LoraplexError
from app.errors import ApiError
from app.serving.names import UnusableAdapterError
from engines.protocol import EngineError, InvalidRequestError

CLIENT_CLOSED = 499
"""Logs show this status for a client that left before its response began."""

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def install(app: FastAPI) -> None:
    # Starlette re-raises an error after the handler for Exception has answered, so that it is
    # logged. Expected errors get their own handlers to avoid that.
    for kind in LoraplexError, HTTPException, RequestValidationError, ClientDisconnect, Exception:
        app.add_exception_handler(kind, _handle)


def error_response(error: ApiError) -> Response:
    body = msgspec.json.encode(error_body(error))
    return Response(body, error.status, error.headers, media_type="application/json")


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            # A file's name can hold surrogates, which JSON cannot.
            "message": str(error).encode(errors="backslashreplace").decode(),
            "type": _TYPES.get(error.status, kind),
            "param": error.param,
            "code": error.code,
        }
    }


def as_api_error(error: Exception) -> ApiError:
    """Give an exception its HTTP status and code. An unexpected one becomes a bare 500."""
    match error:
        case ApiError():
            return error
        case AdapterUnavailableError():
            retry = {"Retry-After": "1"}
            return ApiError(str(error), status=503, code="adapter_unavailable", headers=retry)
        case AdapterError():
            return ApiError(str(error), param="model", code="invalid_adapter")
        case InvalidRequestError():
            return ApiError(str(error))
        case EngineError():
            return ApiError(str(error), status=503, code="engine_unavailable")
        case RequestValidationError():
            first = error.errors()[0]
            param = str(first["loc"][-1])
            return ApiError(f"Invalid `{param}`: {first['msg']}.", param=param)
        case ClientDisconnect():
            return ApiError("The connection closed before the body ended.", status=CLIENT_CLOSED)
        case _:
            return ApiError("The server failed. Its log has the cause.", status=500)


async def _handle(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        refusal = as_api_error(error)
        # The middleware writes these in the request's log line.
        request.state.error_code = refusal.code
        if isinstance(refusal, UnusableAdapterError):
            request.state.unusable_model = refusal.name
        return error_response(refusal)
    message = error.detail
    if error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        route = f"{request.method} {request.scope['path'][:200]}"
        message = f"There is no route {route}. /openapi.json lists them; OpenAI's start with /v1."
    return error_response(ApiError(message, status=error.status_code, headers=error.headers))
