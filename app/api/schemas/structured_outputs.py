"""This module defines the fields that constrain the output: OpenAI's, and vLLM's."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from app.api import limits
from app.api.json_input import parse_json
from app.api.schemas.base import Items, Json, Wire
from app.errors import ApiError
from app.generation.json_schema import ANY_OBJECT, json_grammar, without_additional_properties
from app.generation.lark_grammar import choice_grammar, regex_grammar, written_grammar
from engines.protocol import Grammar

_INSTEAD_OF_STRUCTURAL_TAG = (
    "Its format is XGrammar's, and llguidance enforces grammars here. Use `tools` with "
    "`strict`, or a Lark grammar with `%json` between the tags."
)


def check_schema_size(schema: Any) -> Any:
    if len(msgspec.json.encode(schema)) > limits.SCHEMA_BYTES:
        raise ValueError(f"It is over the limit of {limits.SCHEMA_BYTES >> 10} KiB")
    return schema


def _parse_if_text(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    try:
        return parse_json(check_schema_size(schema).encode())
    except ApiError:
        raise ValueError(
            f"Expected a JSON schema, as an object or as JSON text up to {limits.JSON_DEPTH} deep"
        ) from None


Schema = Annotated[Json, AfterValidator(check_schema_size)]
SchemaOrText = Annotated[Schema, BeforeValidator(_parse_if_text)]
GrammarText = Annotated[str, Field(min_length=1), AfterValidator(check_schema_size)]
ChoiceTexts = Annotated[Items[str], Field(min_length=1), AfterValidator(check_schema_size)]


class JsonSchema(Wire):
    # A schema is always enforced, whatever `strict` says.
    inert = frozenset({"name", "description", "strict"})

    definition: Schema = Field(dict(ANY_OBJECT), alias="schema")


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_structural_tag(cls, kind: Any) -> Any:
        if kind == "structural_tag":
            raise ValueError(f"`structural_tag` is not supported. {_INSTEAD_OF_STRUCTURAL_TAG}")
        return kind

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('`json_schema` goes with "type": "json_schema", and only with that')
        return self

    @property
    def required_schema(self) -> Mapping[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(Wire):
    """This has one constraint, and options that apply if it is JSON."""

    inert = frozenset({"disable_fallback"})
    refused: ClassVar[Mapping[str, str]] = {"structural_tag": _INSTEAD_OF_STRUCTURAL_TAG}

    json_schema: SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    regex: GrammarText | None = None
    choice: ChoiceTexts | None = None
    grammar: GrammarText | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: Annotated[str, Field(max_length=limits.WORD_CHARS)] | None = None

    @model_validator(mode="after")
    def _has_no_conflict(self) -> Self:
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise ValueError("Set `disable_any_whitespace` or `whitespace_pattern`, not both")
        return self


class StructuredOutputFields(Wire):
    """These are a body's ways to constrain the output. It may use one of them."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText | None = None
    guided_regex: GrammarText | None = None
    guided_choice: ChoiceTexts | None = None
    guided_grammar: GrammarText | None = None
    guided_whitespace_pattern: Annotated[str, Field(max_length=limits.WORD_CHARS)] | None = None

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        fields = list(self._constraints())
        if len(fields) > 1:
            raise ApiError(
                f"`{fields[0]}` and `{fields[1]}` both constrain the output. Keep one of them.",
                param=fields[1],
                code="invalid_value",
            )
        if self.structured_outputs and not fields:
            raise ApiError(
                "`structured_outputs` needs one of `json`, `json_object`, `regex`, `choice` "
                "and `grammar`. Add one, or leave the field out.",
                param="structured_outputs",
                code="invalid_value",
            )
        return self

    @property
    def grammar_field(self) -> str | None:
        """Return the name of the field that constrains the output, if one does."""
        return next(iter(self._constraints()), None)

    def requested_grammar(self) -> Grammar | None:
        """Return the grammar that the body asks for, or raise an `ApiError`."""
        field = self.grammar_field
        if field is None:
            return None
        try:
            return self._grammar(field, self._constraints()[field])
        except ValueError as error:
            message = f"Invalid `{field}`: {error}."
            raise ApiError(message, param=field, code="invalid_value") from None

    def _grammar(self, field: str, value: Any) -> Grammar:
        match field:
            case "structured_outputs.regex" | "guided_regex":
                return regex_grammar(value)
            case "structured_outputs.choice" | "guided_choice":
                return choice_grammar(value)
            case "structured_outputs.grammar" | "guided_grammar":
                return written_grammar(value)
            case _:
                return self._json_grammar(value)

    def _json_grammar(self, schema: Mapping[str, Any]) -> Grammar:
        whitespace = self.guided_whitespace_pattern
        if options := self.structured_outputs:
            if options.disable_additional_properties:
                schema = without_additional_properties(schema)
            if options.whitespace_pattern is not None:
                whitespace = options.whitespace_pattern
        return json_grammar(schema, whitespace_pattern=whitespace)

    def _constraints(self) -> dict[str, Any]:
        """Return the value of each field that constrains the output, by the field's name."""
        values: dict[str, Any] = {"response_format": self.response_format.required_schema}
        if outputs := self.structured_outputs:
            values |= {
                "structured_outputs.json": outputs.json_schema,
                "structured_outputs.json_object": ANY_OBJECT if outputs.json_object else None,
                "structured_outputs.regex": outputs.regex,
                "structured_outputs.choice": outputs.choice,
                "structured_outputs.grammar": outputs.grammar,
            }
        values |= {
            "guided_json": self.guided_json,
            "guided_regex": self.guided_regex,
            "guided_choice": self.guided_choice,
            "guided_grammar": self.guided_grammar,
        }
        return {field: value for field, value in values.items() if value is not None}
