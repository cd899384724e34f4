"""What all requests' models share: strict types, fields without effect, and errors that name the field."""

import json
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails

from jaxir.api.openai_format import Call, Json
from jaxir.checks import shown
from jaxir.errors import JaxirError
from jaxir.pacing import pace

T = TypeVar("T")

Many = Annotated[list[T], Field(fail_fast=True)]
"""A list that is checked only up to its first fault, since millions of errors would be slow to make."""
Tagged = Annotated[T, Field(discriminator="type")]
AsGiven = Annotated[T, WrapValidator(lambda value, check: (check(value), value)[1])]
"""Checked, but left as the JSON that it was, for a chat template that reads any key and in their order."""
Switch = Annotated[bool, BeforeValidator(lambda value: bool(value) if value in (0, 1) else value)]
Prompt = str | Many[int]

_STEPS_AN_OBJECT = 10
_KINDS = {
    "bool": "true or false",
    "int": "an integer",
    "float": "a number",
    "string": "text",
    "list": "a list",
    **dict.fromkeys(("dict", "model", "model_attributes"), "an object"),
}


def default_type(name: str) -> BeforeValidator:
    """For a tagged union whose objects may leave their type out."""

    def fill(given: Any) -> Any:
        return given | {"type": name} if isinstance(given, dict) and given.get("type") is None else given

    return BeforeValidator(fill)


def _describe_idle_fields(schema: Json, model: type["Body"]) -> None:
    idle: Json = {name: {"description": "Has no effect."} for name in model.ignored}
    schema["properties"] |= idle | {name: {"enum": [*values, None]} for name, values in model.only.items()}


class Body(BaseModel):
    """A JSON object. Null counts as absent. An unknown field is refused, as it might change the result."""

    model_config = ConfigDict(strict=True, extra="forbid", json_schema_extra=_describe_idle_fields)
    ignored: ClassVar[tuple[str, ...]] = ()
    """Fields that cannot change the result."""
    only: ClassVar[dict[str, list[Any]]] = {}
    """Fields for what jaxir lacks, each with the values that ask for nothing."""

    @classmethod
    def read(cls, given: Any) -> Self:
        """Raises `JaxirError`, which names the field at fault."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise JaxirError(_explain(error.errors(include_url=False), given)) from None
        except UnicodeEncodeError:  # Pydantic's, as it quotes an unknown type
            raise JaxirError("a type in the request holds a lone surrogate") from None

    def given(self, *names: str, **renamed: str) -> Json:
        """Those of these fields that have a value. `ours="theirs"` gives a field another name."""
        pairs = [*zip(names, names, strict=True), *renamed.items()]
        return {ours: value for ours, theirs in pairs if (value := getattr(self, theirs)) is not None}

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        pace(_STEPS_AN_OBJECT + len(given))
        known, kept = {field.alias or name for name, field in cls.model_fields.items()}, {}
        for name, value in given.items():
            if value is None or name in cls.ignored or value in cls.only.get(name, ()):
                continue
            if name in known:
                kept[name] = value
            elif name in cls.only or cls.model_config["extra"] == "forbid":
                reason = [f"it can only be {json.dumps(each)}" for each in cls.only.get(name, [])[:1]]
                raise UnsupportedError(name, *reason)
        return kept


class Part(Body):
    """A part of a conversation. Clients send replies back with notes of their own, which are passed over."""

    model_config = ConfigDict(extra="ignore")


class CallBody(Body):
    """A request for a generation, in any API's words."""

    model: Any = Field(None, description="Any name, unless there are adapters to choose among.")
    stream: bool = False

    def call(self) -> Call:
        raise NotImplementedError


class UnsupportedError(ValueError):
    """For a validator to raise, with a field's name and perhaps a reason."""


def _explain(errors: list[ErrorDetails], given: Any) -> str:
    """Each member of a union has an error. The one that got furthest is what the client meant."""
    errors = [error for error in errors if error["type"] == "too_long"] or errors  # whose items went unread
    paths = [_path(error, given) for error in errors]
    path = max(paths, key=len)
    own = [error for error, each in zip(errors, paths, strict=True) if each == path]
    error = next((each for each in own if not each["type"].endswith("_type")), own[0])
    name, details = _spelled(path) or "the request", error.get("ctx", {})
    match error["type"]:
        case "missing":
            return f"{_spelled(path[:-1]) or 'this request'} needs {path[-1]!r}"
        case "union_tag_not_found":
            return f"{name} needs 'type'"
        case "union_tag_invalid":
            return f"{name}.type must be one of {details['expected_tags']}, not {shown(details['tag'])}"
        case "value_error" if isinstance(details["error"], UnsupportedError):
            field, *reason = details["error"].args
            return ": ".join([f"the field {_spelled([*path, field])[:200]!r} is not supported", *reason])
        case "value_error":
            return f"{name} {details['error']}"
        case kind if kind.endswith("_type"):
            kinds = (_KINDS.get(each["type"].removesuffix("_type"), "of another type") for each in own)
            return f"{name} must be {' or '.join(dict.fromkeys(kinds))}, not {shown(error['input'])}"
        case "too_short" | "too_long" | "string_too_long":
            return f"{name} must {error['msg'].partition(' should ')[2].replace(' after validation', '')}"
    return f"{name} {error['msg'].replace('Input should', 'must')}, not {shown(error['input'])}"


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """The keys and indices that lead to a fault. Pydantic mixes the names of unions' members with them."""
    path, steps = list[str | int](), error["loc"]
    for step, after in zip(steps, [*steps[1:], None], strict=False):
        is_index = isinstance(value, list) and isinstance(step, int)
        if is_index or (isinstance(value, dict) and step in value and not _is_tag(value, step, after)):
            path, value = [*path, step], value[step]
    return [*path, steps[-1]] if error["type"] == "missing" and path[-1:] != [steps[-1]] else path


def _is_tag(value: dict[Any, Any], step: str | int, after: str | int | None) -> bool:
    """An object's type, such as "text", may be one of its keys too."""
    return step == value.get("type") and bool(after) and (step == after or type(value[step]) is not dict)


def _spelled(path: list[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
