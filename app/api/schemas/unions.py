"""These validators choose a union's member first, so that an error has the path that was sent.

pydantic would try every member, and put the members' names into the path.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator


def by_type(
    models: Mapping[str, type[BaseModel]], remedy: str, default: str | None = None
) -> WrapValidator:
    """Return a validator that reads an object as the model that its `type` names.

    An object without a `type` has the type `default`. Any other type is refused with `remedy`.
    """

    def validate(value: Any, _: ValidatorFunctionWrapHandler) -> BaseModel:
        if not isinstance(value, dict):
            raise ValueError("Input should be an object")
        kind = value.get("type") or default
        if not isinstance(kind, str):
            raise ValueError(f"It needs a `type`, such as `{next(iter(models))}`")
        if kind not in models:
            raise ValueError(f"The type `{kind[:64]}` is not supported. {remedy}")
        return models[kind].model_validate(value)

    return WrapValidator(validate)


def text_or(other: Any) -> WrapValidator:
    """Return a validator that reads a string as the union does, and anything else as `other`."""
    adapter = TypeAdapter(other)

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, str):
            return handler(value)
        return adapter.validate_python(value, strict=True)

    return WrapValidator(validate)
