"""The context of a request: key-value pairs that describe the visitor and the page."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field, GetPydanticSchema, StringConstraints
from pydantic_core import core_schema

from adbandit.domain.limits import MAX_CONTEXT_KEYS, MAX_CONTEXT_TEXT_LENGTH, MAX_CONTEXT_VALUES

# A single value stays a string, so that the common case is validated without calling Python.
type ContextValue = str | tuple[str, ...]
type Context = Mapping[str, ContextValue]
type FeatureRow = Sequence[ContextValue | None]  # one entry per feature of a placement


def list_values(value: ContextValue | None) -> tuple[str, ...]:
    """Return the distinct values of one key. An empty string counts as absent."""
    values = (value,) if isinstance(value, str) else value or ()
    return tuple(dict.fromkeys(filter(None, values)))


def _format_scalar(value: bool | float) -> str:
    return str(value).lower().removesuffix(".0")[:MAX_CONTEXT_TEXT_LENGTH]


def build_values_schema(max_values: int) -> GetPydanticSchema:
    """Build the validator of one text or a list of texts. It lowercases and strips them."""
    text = core_schema.str_schema(
        max_length=MAX_CONTEXT_TEXT_LENGTH, to_lower=True, strip_whitespace=True, strict=True
    )
    scalars = [
        core_schema.no_info_after_validator_function(_format_scalar, schema)
        for schema in (
            core_schema.bool_schema(strict=True),
            core_schema.int_schema(strict=True),
            core_schema.float_schema(strict=True, allow_inf_nan=False),
        )
    ]
    item = core_schema.union_schema([text, *scalars], mode="left_to_right")
    items = core_schema.tuple_schema(
        [item], variadic_item_index=0, max_length=max_values, strict=False
    )
    schema = core_schema.union_schema(
        [text, items, *scalars],
        mode="left_to_right",
        custom_error_type="context_value",
        custom_error_message=f"should be a string of up to {MAX_CONTEXT_TEXT_LENGTH} characters, "
        f"or a list of up to {max_values:,} such strings",
        serialization=core_schema.simple_ser_schema("any"),
    )
    return GetPydanticSchema(lambda source, handler: schema)


ContextKey = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.-]{0,63}$", to_lower=True)]
ContextField = Annotated[
    dict[ContextKey, Annotated[Any, build_values_schema(MAX_CONTEXT_VALUES)]],
    Field(max_length=MAX_CONTEXT_KEYS),
]
FeatureNames = Annotated[list[ContextKey], AfterValidator(lambda keys: list(dict.fromkeys(keys)))]
