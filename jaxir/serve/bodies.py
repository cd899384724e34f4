"""Reads a request's body, within its limits, as its model."""

import asyncio
import io
import json
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from jaxir.api.bodies.base import Body, CallBody
from jaxir.api.openai_format import Call, Json
from jaxir.api.pictures import image_characters
from jaxir.errors import JaxirError
from jaxir.files import MAX_DEPTH, decode_text, too_deep
from jaxir.pacing import pace
from jaxir.serve.places import Places
from jaxir.serve.replies import hung_up
from jaxir.serve.settings import HttpError

T = TypeVar("T")

_SMALL = 2**14  # bytes, which are parsed sooner than they are handed to a thread


async def read_json(
    request: Request, model: type[Body], places: Places, most: int, with_images: int = 0
) -> Body | Call:
    """A generation's comes as its `Call`. Only images may take it past `most`, up to `with_images`."""
    data = await _read(request, max(most, with_images))

    def parse() -> Body | Call:
        text = decode_text(data, "the body")
        if _has_more_values(text, max(most // 2, 2**19)):
            raise HttpError(413, "request_too_large", "the body holds too many JSON values")
        try:
            body = json.loads(text, parse_constant=_no_constant)
        except (ValueError, RecursionError) as error:
            raise JaxirError(f"the body is not JSON: {error}") from None
        if not isinstance(body, dict) or too_deep(body):
            raise JaxirError(f"the body must be a JSON object, nested at most {MAX_DEPTH} deep")
        if not isinstance(checked := model.read(body), CallBody):
            return checked
        call = checked.call()
        if len(data) > most and _characters(body) - image_characters(call.prompts[0]) > most:
            raise HttpError(413, "request_too_large", f"the body may have {most:,} bytes besides its images")
        return call

    return parse() if len(data) <= _SMALL else await _aside(request, places, parse)


async def read_form(request: Request, model: type[Body], places: Places, most: int) -> Body:
    """A file comes as its bytes. Of a field that is repeated, the values are joined by commas."""
    data = await _read(request, most)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise JaxirError("the body must be multipart/form-data")
    file = io.BytesIO(data)

    async def receive() -> Message:
        pace(0)
        return {"type": "http.request", "body": (part := file.read(2**16)), "more_body": bool(part)}

    async def parse() -> Json:
        try:
            async with Request(request.scope, receive).form(max_files=1, max_fields=32) as form:
                files = {name: await each.read() for name, each in form.items() if not isinstance(each, str)}
                return {name: ",".join(map(str, form.getlist(name))) for name in form} | files
        except (HTTPException, ValueError, LookupError) as error:
            raise JaxirError(f"the body is not a valid form: {getattr(error, 'detail', error)}") from None

    return await _aside(request, places, lambda: model.read(asyncio.run(parse())))


async def _read(request: Request, most: int) -> bytes:
    too_large = HttpError(413, "request_too_large", f"the body may have at most {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            if len(data) > most:
                raise too_large
    except ClientDisconnect:
        raise hung_up() from None
    request.state.size = len(data)
    return bytes(data)


async def _aside(request: Request, places: Places, parse: Callable[[], T]) -> T:
    with places.take(1, needs_model=False):
        return await places.aside(request, parse)


def _has_more_values(text: str, most: int) -> bool:
    """Parsing stops every thread, for a time that grows with their number. A list, an object or a key is as
    five, and a long number as half its digits."""
    count, quotes, escape = 0, 0, ""
    for start in range(0, len(text), _SMALL):
        piece = (escape + text[start : start + _SMALL]).replace("\\\\", "").replace('\\"', "")
        runs, escape = piece.split('"'), "\\" * piece.endswith("\\")
        outside = "".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        count += max(
            outside.count(",") + 4 * sum(map(outside.count, "[{:")), len(outside.replace(" ", "")) // 2
        )
        if count + quotes // 2 > most:
            return True
        pace(len(runs))
    return False


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 1


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"it has {name}")
