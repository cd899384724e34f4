"""What a request has to pass before any work: the key, the limits on its body, and a place in the queue."""

import hmac
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxir.api.openai_format import Json
from jaxir.errors import JaxirError
from jaxir.files import MAX_DEPTH, too_deep
from jaxir.serve.replies import hung_up, refusal
from jaxir.serve.settings import HttpError


class RequireKey:
    """Around the whole application, so that no route can be added without it."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope.get("headers", ())).get(b"authorization", b"").partition(b" ")
        has_key = scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._key)
        if has_key or scope["type"] == "lifespan" or scope["path"] == "/health":
            await self._app(scope, receive, send)
        else:
            await refusal(HttpError(401, "invalid_api_key", "the API key is missing or wrong"))(
                scope, receive, send
            )


async def read_json(request: Request, most: int) -> Json:
    data = await _read(request, most)
    try:
        body = json.loads(data, parse_constant=_no_constant)
    except (ValueError, RecursionError) as error:
        raise JaxirError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict) or too_deep(body):
        raise JaxirError(f"the body must be a JSON object, nested at most {MAX_DEPTH} deep")
    return body


async def read_form(request: Request, most: int) -> Json:
    """A file comes as its bytes. Of a field that is repeated, the values are joined by commas."""
    data = await _read(request, most)

    async def receive() -> Message:
        return {"type": "http.request", "body": data}

    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise JaxirError("the body must be multipart/form-data")
    try:
        async with Request(request.scope, receive).form(max_files=1, max_fields=32) as form:
            texts = {name: ",".join(map(str, form.getlist(name))) for name in form}
            return texts | {
                name: await each.read() for name, each in form.items() if not isinstance(each, str)
            }
    except (HTTPException, ValueError, LookupError) as error:
        raise JaxirError(f"the body is not a valid form: {getattr(error, 'detail', error)}") from None


def fields(body: Json, required: str, *optional: str) -> Json:
    """Those that have a value. One that is not known is refused, since it might change the result."""
    if body.get(required) is None:
        raise JaxirError(f"this request needs {required!r}")
    given = {name: value for name, value in body.items() if value not in (None, "") or name == required}
    if unknown := given.keys() - {required, *optional, "model", "user"}:
        raise JaxirError(f"the field {min(unknown)!r} is not supported")
    return given


def choice(body: Json, name: str, allowed: tuple[str, ...]) -> str:
    """The first is the default."""
    if (value := body.get(name, allowed[0])) not in allowed:
        raise JaxirError(f"{name} must be {' or '.join(allowed)}, not {value!r}")
    return value


def flag(body: Json, name: str) -> bool:
    if not isinstance(value := body.get(name), bool | None):
        raise JaxirError(f"{name} must be true or false")
    return bool(value)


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
    return bytes(data)


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"it has {name}")


class Places:
    """Counts the sequences that are being prepared, wait or run. Used only on the event loop."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.taken = 0
        self.ready = False

    @contextmanager
    def take(self, count: int, needs_model: bool = True) -> Iterator[None]:
        if needs_model and not self.ready:
            raise HttpError(503, "warming_up", "the model is still being compiled")
        if self.taken and self.taken + count > self.capacity:
            raise HttpError(
                429, "queue_full", f"the server is busy with {self.taken} sequences; try again soon"
            )
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count
