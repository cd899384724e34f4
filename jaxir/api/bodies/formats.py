"""The many ways to ask for an answer's format."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxir.api.bodies.base import Body, Many, Part, Tagged
from jaxir.api.openai_format import Json
from jaxir.errors import JaxirError
from jaxir.schema import regex

ANY_OBJECT = {"type": "object"}
Choices = Annotated[Many[str], Field(min_length=1)]


class TextFormat(Body):
    type: Literal["text"]

    def wanted(self) -> None:
        return None


class ObjectFormat(Body):
    type: Literal["json_object"]
    schema_: Json | None = Field(None, alias="schema")

    def wanted(self) -> Json:
        return self.schema_ or ANY_OBJECT


class NamedSchema(Part):
    schema_: Json = Field(alias="schema")


class SchemaFormat(Body):
    """Chat completions have the schema inside `json_schema`. The other APIs and llama.cpp have it here."""

    ignored: ClassVar = ("name", "description", "strict")
    type: Literal["json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(None, alias="schema")

    def wanted(self) -> Json:
        if (schema := self.json_schema.schema_ if self.json_schema else self.schema_) is None:
            raise JaxirError('a format of the type "json_schema" needs json_schema.schema, or schema')
        return schema


Format = Tagged[TextFormat | ObjectFormat | SchemaFormat]


class StructuredOutputs(Body):
    """vLLM's."""

    ignored: ClassVar = ("disable_fallback",)
    only: ClassVar = {"disable_any_whitespace": [False], "disable_additional_properties": [False]}
    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None


class Formats(Body):
    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None

    def format_keywords(self) -> Json:
        """`schema`, if any field asks for one."""
        asked: dict[str, Any] = self.given("json_schema", "guided_json", "guided_regex", "guided_choice")
        asked["response_format"] = self.response_format and self.response_format.wanted()
        if outputs := self.structured_outputs:
            inner = outputs.given("regex", "choice", json="json_")
            inner["json_object"] = ANY_OBJECT if outputs.json_object else None
            asked |= {f"structured_outputs.{name}": value for name, value in inner.items()}
        asked = {name: value for name, value in asked.items() if value is not None}
        if len(asked) > 1:
            raise JaxirError(f"an answer can have one format, but there are {' and '.join(asked)}")
        if not asked:
            return {}
        name, value = asked.popitem()
        return {"schema": regex(value) if name.endswith("regex") else value}
