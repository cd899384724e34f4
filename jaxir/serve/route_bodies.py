"""Requests to the routes that generate no text."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from jaxir.api.bodies.base import Body, Many, Part, Prompt
from jaxir.api.bodies.completions import Messages
from jaxir.media.speak.speech import FORMATS

MAX_CHARACTERS = 20_000


class ScoreBody(Part):
    context: Prompt
    continuations: Annotated[Many[Prompt], Field(min_length=1)]
    model: str | None = None


class TokenizeBody(Part):
    only: ClassVar = {"tools": [[]], "chat_template_kwargs": [{}], "continue_final_message": [False]}
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    add_generation_prompt: bool = True


class DetokenizeBody(Part):
    tokens: Many[int]


class _MediaBody(Body):
    ignored: ClassVar[tuple[str, ...]] = ("model", "user")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """Forms, and clients that were written for them, send an empty text for a field without a value."""
        return {name: value for name, value in given.items() if value != "" or name == "input"}


class EmbeddingBody(_MediaBody):
    input: Prompt | Many[Prompt]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncate: bool = False


class SpeechBody(_MediaBody):
    ignored: ClassVar = (*_MediaBody.ignored, "voice")
    only: ClassVar = {"stream_format": ["audio"]}
    input: Annotated[str, Field(max_length=MAX_CHARACTERS)]
    response_format: Literal[tuple(FORMATS)] = "mp3"  # type: ignore[valid-type]
    speed: Annotated[float, Field(ge=0.25, le=4)] | None = None
    noise: Annotated[float, Field(ge=0, le=2)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None


def _upload(value: Any) -> bytes:
    if not isinstance(value, bytes):
        raise ValueError("must be an upload; no path or address is opened")
    return value


def _from_text(value: Any) -> Any:
    """A form has only text. What is neither a number nor a boolean stays text, and is refused."""
    try:
        return {"true": True, "false": False}.get(value.lower(), value) if value.isalpha() else float(value)
    except (ValueError, AttributeError):
        return value


class RecordingForm(_MediaBody):
    only: ClassVar = {"timestamp_granularities[]": ["segment"]}
    file: Annotated[bytes, BeforeValidator(_upload), WithJsonSchema({"type": "string", "format": "binary"})]
    language: str | None = None
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, le=2), BeforeValidator(_from_text)] = 0.0
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    stream: Annotated[bool, BeforeValidator(_from_text)] = False
