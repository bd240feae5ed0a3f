"""This module fills the fields that a request left unset with the server's own defaults."""

from typing import TypeVar

from pydantic import BaseModel

from app.api.schemas.base import Addressed
from app.serving.request_defaults import RequestDefaults

Model = TypeVar("Model", bound=BaseModel)


def with_defaults(body: Model, defaults: RequestDefaults) -> Model:
    """Return the body with the defaults filled in. Triton's bodies keep Triton's defaults.

    The default length is not filled in here, because it must fit beside the prompt's tokens.
    """
    if not defaults.values or not isinstance(body, Addressed):
        return body
    unset = type(body).model_fields.keys() - body.model_fields_set
    return body.model_copy(update={k: v for k, v in defaults.values.items() if k in unset})
