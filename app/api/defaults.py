"""This module fills the fields that a request left unset with the server's own defaults."""

from typing import Any, TypeVar

from pydantic import BaseModel

from app.api.schemas.base import Addressed
from app.serving.request_defaults import RequestDefaults

Model = TypeVar("Model", bound=BaseModel)

_LENGTH_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


def with_defaults(body: Model, defaults: RequestDefaults, max_model_len: int) -> Model:
    """Return the body with the defaults filled in. Triton's bodies keep Triton's defaults.

    `model_fields_set` still names only the fields that the client sent.
    """
    if not defaults.values or not isinstance(body, Addressed):
        return body
    unset = type(body).model_fields.keys() - body.model_fields_set
    update = {name: value for name, value in defaults.values.items() if name in unset}
    length = defaults.values.get("max_new_tokens")
    # A reply ends with the context anyway, and asking for a longer one would be refused.
    if length is not None and length < max_model_len:
        update |= _default_length(body, length)
    filled = body.model_copy(update=update)
    filled.model_fields_set.difference_update(update)
    return filled


def _default_length(body: BaseModel, length: int) -> dict[str, Any]:
    """Return a limit for a body that has none. A completion always has one, as in vLLM."""
    fields = [name for name in _LENGTH_FIELDS if name in type(body).model_fields]
    if not fields or any(getattr(body, name) is not None for name in fields):
        return {}
    return {fields[0]: max(length, getattr(body, "min_tokens", 0))}
