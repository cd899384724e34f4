"""What a request has to pass before any work: the key, the limits on its body, and a place in the queue."""

import hmac
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxir.api.openai_format import Json
from jaxir.errors import JaxirError
from jaxir.files import MAX_DEPTH, too_deep
from jaxir.serve.settings import HttpError


def reply(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a lone surrogate."""
    return Response(json.dumps(body, allow_nan=False), status, headers, "application/json")


def refusal(error: HttpError) -> Response:
    return reply(error.body, error.status, error.headers)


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


async def read_body(request: Request, most: int) -> Json:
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
        raise HttpError(499, "cancelled", "the client hung up") from None
    try:
        body = json.loads(data, parse_constant=_no_constant)
    except (ValueError, RecursionError) as error:
        raise JaxirError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict) or too_deep(body):
        raise JaxirError(f"the body must be a JSON object, nested at most {MAX_DEPTH} deep")
    return body


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"it has {name}")


class Places:
    """Counts the sequences that are being prepared, wait or run. Used only on the event loop."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.taken = 0

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        if self.taken and self.taken + count > self.capacity:
            raise HttpError(
                429, "queue_full", f"the server is busy with {self.taken} sequences; try again soon"
            )
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count
