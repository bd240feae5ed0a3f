"""This module reads a request's body into a validated model, whatever its Content-Type says."""

from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from functools import partial
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from app.api import limits
from app.api.body_budget import BodyBudget
from app.api.content_length import declared_length
from app.api.defaults import with_defaults
from app.api.json_input import parse_json
from app.api.state import service_of
from app.errors import ApiError
from app.generation.threads import choose_lane, offload

Model = TypeVar("Model", bound=BaseModel)

_BUDGET = BodyBudget()


async def read_body(request: Request, model: type[Model]) -> Model:
    """Read and validate the body, or raise an `ApiError`. A large one is parsed in a thread.

    Fields that it leaves unset get the server's defaults. The body's size also decides which
    threads do the rest of the request's text work.
    """
    raw = await _read(request)
    # The connection leaves this if the process is short of file descriptors.
    if refusal := getattr(request.state, "refusal", None):
        raise refusal
    choose_lane(len(raw))
    body = await offload(partial(_parse, raw, model), when=len(raw) > limits.SMALL_BODY_BYTES)
    return with_defaults(body, service_of(request).request_defaults)


async def _read(request: Request) -> bytearray:
    _check_size(declared_length(request.headers.raw))
    received, chunks = bytearray(), request.stream()
    async for chunk in chunks:
        received += chunk
        if len(received) > limits.SMALL_BODY_BYTES:
            await _read_rest(request, chunks, received)
    return received


async def _read_rest(request: Request, chunks: AsyncIterator[bytes], received: bytearray) -> None:
    """Read a large body to its end, and charge it to the budget until the response has ended."""
    # FastAPI closes this stack after the response, as it does for uploaded files.
    charge = request.scope["fastapi_middleware_astack"].enter_context(_BUDGET.charge())
    async with _BUDGET.uploading(charge):
        chunk: bytes | None = b""
        while chunk is not None:
            received += chunk
            _check_size(len(received))
            _BUDGET.grow(charge, len(received))
            chunk = await anext(chunks, None)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(
            f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB. Split the request.",
            status=413,
            code="request_too_large",
        )


def _parse(raw: bytearray, model: type[Model]) -> Model:
    # Windows editors start a file with a byte order mark, which JSON does not allow.
    if raw.startswith(BOM_UTF8):
        del raw[: len(BOM_UTF8)]
    data = parse_json(raw)
    if not isinstance(data, dict):
        raise ApiError("The body must be a JSON object.", code="invalid_json")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError) -> ApiError:
    """Turn pydantic's first complaint into an error that names the field."""
    first = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:64]}" for p in first["loc"])
    param = path.removeprefix(".") or None
    if first["type"] == "missing":
        return ApiError(f"`{param}` is required.", param=param, code="missing_required_parameter")
    if first["type"] == "extra_forbidden":
        return ApiError(
            f"`{param}` is not a field that this route knows. Remove it, or check its spelling.",
            param=param,
            code="unknown_parameter",
        )
    reason = first["msg"].removeprefix("Value error, ").rstrip(".")
    if first["type"] == "model_type":
        reason = "Input should be an object"
    return ApiError(f"Invalid `{param or 'body'}`: {reason}.", param=param, code="invalid_value")
