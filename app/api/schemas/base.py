"""Every body is read strictly: null means the default, and an unknown field is refused."""

from array import array
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from app.api import limits
from app.errors import ApiError
from app.generation.job import Mix

T = TypeVar("T")

Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]
"""Validation of such a list stops at the first bad item, so a million bad items cost one error."""
Word = Annotated[str, Field(max_length=limits.WORD_CHARS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]


def expecting(what: str) -> WrapValidator:
    """Return a validator for a union that says what is expected, not how each member failed."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Expected {what}") from None

    return WrapValidator(validate)


def _keep_array(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, array):
        return value or handler([])
    return handler(value)


PACKED = WrapValidator(_keep_array)
"""With this, a list of token ids may be the `array` that `parse_json` makes of very many."""


def listed(value: str | list[str]) -> tuple[str, ...]:
    """Return one string or several as a tuple, without duplicates and empty strings."""
    return tuple(dict.fromkeys(filter(None, [value] if isinstance(value, str) else value)))


def _list_inert(schema: Json, model: type["Wire"]) -> None:
    schema["properties"] |= {
        name: {"description": "Has no effect."} for name in sorted(model.inert)
    }


class Wire(BaseModel):
    """This is the base class of the JSON objects that the generating routes accept."""

    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, json_schema_extra=_list_inert
    )

    inert: ClassVar[frozenset[str]] = frozenset()
    """These fields are accepted and dropped, because they cannot change the answer."""
    refused: ClassVar[Mapping[str, str]] = {}
    """These fields of other servers would change the answer. Each maps to what to do instead."""
    harmless: ClassVar[Mapping[str, object]] = {}
    """A refused field is accepted with the value given here, which asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > limits.FIELDS:
            raise ValueError(f"It has more than {limits.FIELDS} fields")
        kept = {}
        for name, value in data.items():
            if value is None or name in cls.inert:
                continue
            if name not in cls.refused:
                # JSON does not tell 16.0 from 16, so a whole float is accepted as an integer.
                kept[name] = int(value) if isinstance(value, float) and value % 1 == 0 else value
            elif value != cls.harmless.get(name):
                raise ApiError(
                    f"`{name}` is not supported. {cls.refused[name]}",
                    param=name,
                    code="unsupported_parameter",
                )
        return kept


class MixedAdapter(Wire):
    name: Word
    scale: Annotated[float, Field(ge=-limits.MIX_SCALE, le=limits.MIX_SCALE)] = 1.0


Lora = Annotated[
    Word | Annotated[Items[MixedAdapter], Field(max_length=limits.MIXED_ADAPTERS)],
    expecting(
        f"an adapter's name, or a list of up to {limits.MIXED_ADAPTERS} objects, each with a "
        f"`name` and a `scale` from -{limits.MIX_SCALE} to {limits.MIX_SCALE}"
    ),
]


class Addressed(Wire):
    """This body names a model."""

    model: Word | None = Field(None, description="The base model, an adapter, or `BASE:ADAPTER`.")
    lora: Lora | None = Field(
        None, description="An adapter or a weighted mix, when `model` is the base model."
    )

    @property
    def chosen_lora(self) -> str | Mix | None:
        if isinstance(self.lora, list):
            return tuple((part.name, part.scale) for part in self.lora) or None
        return self.lora
