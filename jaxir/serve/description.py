"""The bodies, for the OpenAPI description. The engine's own checks decide what is accepted."""

from jaxir.api.openai_format import Json
from jaxir.media.speak.speech import FORMATS
from jaxir.ops.sampling import MAX_ALTERNATIVES
from jaxir.serve.media import MAX_CHARACTERS, TRANSCRIPT_FORMATS

_TEXT, _FLAG, _OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
_SEED = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


def _number(least: float, most: float) -> Json:
    return {"type": "number", "minimum": least, "maximum": most}


def _integer(least: int, most: int) -> Json:
    return {"type": "integer", "minimum": least, "maximum": most}


def _list(items: Json, least: int = 1) -> Json:
    return {"type": "array", "items": items, "minItems": least}


def _object(required: Json, **optional: Json) -> Json:
    return {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }


def _body(schema: Json, media_type: str = "application/json") -> Json:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def media_bodies() -> dict[str, Json]:
    """By route, as FastAPI's `openapi_extra`."""
    text = {"anyOf": [_TEXT, _list(_integer(0, 2**31 - 1))]}
    embedding = _object(
        {"input": {"anyOf": [text, _list(text)]}},
        model=_TEXT,
        encoding_format={"enum": ["float", "base64"]},
        dimensions={"type": "integer", "minimum": 1},
        truncate=_FLAG,
    )
    recording = _object(
        {"file": {"type": "string", "format": "binary"}},
        model=_TEXT,
        language=_TEXT,
        prompt=_TEXT,
        response_format={"enum": list(TRANSCRIPT_FORMATS)},
        temperature=_number(0, 2),
        stream=_FLAG,
    )
    speech = _object(
        {"input": _TEXT | {"maxLength": MAX_CHARACTERS}},
        model=_TEXT,
        voice=_TEXT,
        response_format={"enum": list(FORMATS)},
        speed=_number(0.25, 4),
        noise=_number(0, 2),
        seed=_SEED,
    )
    return {
        "/v1/embeddings": _body(embedding),
        "/v1/audio/transcriptions": _body(recording, "multipart/form-data"),
        "/v1/audio/translations": _body(recording, "multipart/form-data"),
        "/v1/audio/speech": _body(speech),
    }


def text_bodies(vocab: int, ctx: int, max_n: int) -> dict[str, Json]:
    ids, alternatives = _list(_integer(0, vocab - 1)), _integer(0, MAX_ALTERNATIVES)
    prompt = {"anyOf": [_TEXT, ids]}
    function = _object({"name": _TEXT}, description=_TEXT, parameters=_OBJECT, strict=_FLAG)
    tools = _list(_object({"type": {"const": "function"}, "function": function}))
    address = _object({"url": _TEXT | {"pattern": "^data:image/[a-z]+;base64,"}}, detail=_TEXT)
    parts = [
        _object({"type": {"const": name}, name: it}) for name, it in (("text", _TEXT), ("image_url", address))
    ]
    content = {"anyOf": [_TEXT, {"type": "null"}, _list({"anyOf": parts})]}
    role = {"enum": ["system", "developer", "user", "assistant", "tool"]}
    messages = _list(
        _object({"role": role, "content": content}, name=_TEXT, tool_call_id=_TEXT, tool_calls=_list(_OBJECT))
    )
    shared: Json = {
        "model": _TEXT,
        "max_tokens": _integer(0, ctx),
        "n": _integer(1, max_n),
        "temperature": _number(0, 1e6),
        "top_k": _integer(0, vocab),
        "top_p": _number(0, 1),
        "min_p": _number(0, 1),
        "seed": _SEED,
        "presence_penalty": _number(-1e6, 1e6),
        "frequency_penalty": _number(-1e6, 1e6),
        "repeat_penalty": _number(1e-6, 1e6),
        "repeat_window": _integer(0, ctx),
        "logit_bias": {"type": "object", "additionalProperties": {"type": "number"}},
        "stop": {"anyOf": [_TEXT, _list(_TEXT, 0)]},
        "ignore_eos": _FLAG,
        "response_format": _object(
            {"type": {"enum": ["text", "json_object", "json_schema"]}},
            json_schema=_object({"schema": _OBJECT}, name=_TEXT, description=_TEXT, strict=_FLAG),
        ),
        "stream": _FLAG,
        "stream_options": _object({}, include_usage=_FLAG),
    }
    schemas = {
        "/v1/chat/completions": _object(
            {"messages": messages},
            **shared,
            max_completion_tokens=shared["max_tokens"],
            logprobs=_FLAG,
            top_logprobs=alternatives,
            tools=tools,
            tool_choice={"anyOf": [{"enum": ["auto", "required", "none"]}, _OBJECT]},
            parallel_tool_calls=_FLAG,
            reasoning_budget=_integer(0, ctx),
            chat_template_kwargs=_OBJECT,
        ),
        "/v1/completions": _object(
            {"prompt": {"anyOf": [prompt, _list(prompt)]}}, **shared, logprobs=alternatives, echo=_FLAG
        ),
        "/score": _object({"context": prompt, "continuations": _list(prompt)}, model=_TEXT),
        "/tokenize": _object(
            {},
            prompt=_TEXT,
            messages=messages,
            add_special_tokens=_FLAG,
            add_generation_prompt=_FLAG,
            model=_TEXT,
        ),
        "/detokenize": _object({"tokens": ids}, model=_TEXT),
    }
    return {route: _body(schema) for route, schema in schemas.items()}
