"""Replies, event streams and failures."""

import json
import logging
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from itertools import islice
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from jaxir.api.openai_format import Json, error_object
from jaxir.errors import JaxirError
from jaxir.pacing import pace
from jaxir.serve.settings import HttpError

MESSAGES_URL = "/v1/messages"
_PIECES_A_PACE = 1024


def reply(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a lone surrogate."""
    return Response(json.dumps(body, allow_nan=False), status, headers, "application/json")


def long_reply(body: Any) -> Response:
    """In pieces, between which other threads run."""
    pieces, text = json.JSONEncoder(allow_nan=False).iterencode(body), []
    while part := "".join(islice(pieces, _PIECES_A_PACE)):
        text.append(part)
        pace(_PIECES_A_PACE)
    return Response("".join(text), media_type="application/json")


def refusal(error: HttpError, path: str) -> Response:
    """In the shape that the clients of that path read."""
    is_anthropics = f"{path}/".startswith(f"{MESSAGES_URL}/")
    return reply(error.anthropic_body if is_anthropics else error.body, error.status, error.headers)


def event_stream(
    events: AsyncIterator[list[Json]],
    held: AsyncExitStack,
    named: bool = False,
    failure: Callable[[HttpError], list[Json]] = lambda error: [error.body],
) -> Response:
    """One write for each list. Once the status is sent, an error can only be the events of `failure`.

    If `named`, each event is sent under its type. If not, [DONE] follows the last.
    """

    def written(batch: list[Json]) -> str:
        return "".join(
            (f"event: {event['type']}\n" if named else "") + f"data: {json.dumps(event, allow_nan=False)}\n\n"
            for event in batch
        )

    async def lines() -> AsyncIterator[str]:
        async with held:
            try:
                async for batch in events:
                    yield written(batch)
            except Exception as error:
                yield written(failure(as_http_error(error)))
            if not named:
                yield "data: [DONE]\n\n"

    return StreamingResponse(
        lines(),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-cache"},
        background=BackgroundTask(held.aclose),  # for a stream that is never begun
    )


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, JaxirError):
        return HttpError(400, error_object(error)["code"], str(error))
    return error if isinstance(error, HttpError) else internal_error(error)


def internal_error(error: BaseException) -> HttpError:
    """Logs where it arose, and not its message, which might quote a prompt."""
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("jaxir").error("%s at\n%s", type(error).__name__, where)
    return HttpError(500, "internal_error", "the server failed; its log says where")


def hung_up() -> HttpError:
    return HttpError(499, "cancelled", "the client hung up")
