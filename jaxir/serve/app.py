"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

import jaxir
from jaxir.api.bodies.base import Body
from jaxir.api.bodies.completions import ChatBody, CompletionBody
from jaxir.api.openai_format import CHAT_URL, COMPLETIONS_URL, Call
from jaxir.convert.tasks import EMBED, GENERATE, SPEAK, TRANSCRIBE, Task
from jaxir.errors import JaxirError
from jaxir.serve.access import guard
from jaxir.serve.bodies import read_form, read_json
from jaxir.serve.dialects.completions_writer import CompletionsWriter
from jaxir.serve.dialects.messages_body import MessagesBody
from jaxir.serve.dialects.messages_writer import MessagesWriter
from jaxir.serve.dialects.responses_body import ResponsesBody
from jaxir.serve.dialects.responses_writer import ResponsesWriter
from jaxir.serve.media import Embedding, Listening, Speaking
from jaxir.serve.models import Served
from jaxir.serve.replies import MESSAGES_URL, as_http_error, refusal, reply
from jaxir.serve.route_bodies import (
    DetokenizeBody,
    EmbeddingBody,
    RecordingForm,
    ScoreBody,
    SpeechBody,
    TokenizeBody,
)
from jaxir.serve.service import Service
from jaxir.serve.settings import HttpError

Reader = Callable[[Request, type[Body]], Awaitable[Body | Call]]
Handler = Callable[[Any, Request, Any], Awaitable[Response]]

_REFERENCE = "#/components/schemas/{model}"


def make_app(served: Served, on_loopback: bool) -> FastAPI:
    """There are no documentation pages, which would load scripts from elsewhere."""
    settings = served.settings
    app = FastAPI(
        title="jaxir", version=jaxir.__version__, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    guard(app, settings.access, on_loopback)
    llm = served.services[GENERATE].llm if GENERATE in served.services else None
    plain = partial(read_json, places=served.places, most=settings.max_body_bytes)
    pictured = partial(plain, with_images=settings.max_upload_bytes) if llm and llm.can_see else plain
    upload = partial(read_form, places=served.places, most=settings.max_upload_bytes)
    models_in_use = set[type[Body]]()

    def post(route: str, task: Task, model: type[Body], handle: Handler, read: Reader = plain) -> None:
        name, is_served = route.strip("/").replace("/", "_"), task in served.services
        models_in_use.update([model] * is_served)
        media_type = "multipart/form-data" if read is upload else "application/json"
        content = {media_type: {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
        described = {"requestBody": {"required": True, "content": content}}

        @app.post(route, openapi_extra=described, name=name, include_in_schema=is_served)
        async def endpoint(request: Request) -> Response:
            try:
                response = await handle(served.service(task), request, await read(request, model))
            except Exception as error:
                response = refusal(as_http_error(error), route)
            served.metrics.requests.labels(route, response.status_code).inc()
            return response

    for route, body, writer, read in (
        (CHAT_URL, ChatBody, CompletionsWriter, pictured),
        (COMPLETIONS_URL, CompletionBody, CompletionsWriter, plain),
        ("/v1/responses", ResponsesBody, ResponsesWriter, pictured),
        (MESSAGES_URL, MessagesBody, MessagesWriter, pictured),
    ):
        post(route, GENERATE, body, partial(Service.generate, writer=writer), read)
    post(f"{MESSAGES_URL}/count_tokens", GENERATE, MessagesBody, Service.count_tokens, pictured)
    post("/score", GENERATE, ScoreBody, Service.score)
    post("/tokenize", GENERATE, TokenizeBody, Service.tokenize)
    post("/detokenize", GENERATE, DetokenizeBody, Service.detokenize)
    post("/v1/embeddings", EMBED, EmbeddingBody, Embedding.embed)
    post("/v1/audio/transcriptions", TRANSCRIBE, RecordingForm, Listening.transcribe, upload)
    translate = partial(Listening.transcribe, translate=True)
    post("/v1/audio/translations", TRANSCRIBE, RecordingForm, translate, upload)
    post("/v1/audio/speech", SPEAK, SpeechBody, Speaking.speak)

    shared = {"object": "model", "created": int(time.time()), "owned_by": "jaxir"}
    cards = [{"id": each.name, **shared, **each.card()} for each in served.services.values()]
    adapters = served.services[GENERATE].llm.adapters if GENERATE in served.services else ()
    cards += [cards[0] | {"id": name, "parent": cards[0]["id"]} for name in adapters]

    @app.get("/v1/models")
    async def models() -> Response:
        return reply({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if card := next((each for each in cards if each["id"] == name), None):
            return reply(card)
        names = ", ".join(repr(each["id"]) for each in cards)
        return refusal(HttpError(404, "model_not_found", f"this server has only {names}"), "/v1/models")

    @app.get("/tokenizer_info", include_in_schema=bool(llm))
    async def tokenizer_info() -> Response:
        """What lm-evaluation-harness asks before it uses /tokenize."""
        try:
            return served.service(GENERATE).tokenizer_info()
        except JaxirError as error:
            return refusal(as_http_error(error), "/tokenizer_info")

    @app.get("/health")
    async def health() -> Response:
        return reply({"status": "ok"}) if served.places.ready else reply({"status": "warming up"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(served.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        response = refusal(HttpError(error.status_code, "invalid_route", error.detail), request.scope["path"])
        response.headers.update(error.headers or {})
        return response

    _describe(app, models_in_use)
    return app


def _describe(app: FastAPI, models: set[type[Body]]) -> None:
    """FastAPI does not know the bodies' models, since it would read a body without our limits and turns."""
    ordered = sorted(models, key=lambda model: model.__name__)
    _, schemas = models_json_schema([(model, "validation") for model in ordered], ref_template=_REFERENCE)
    description = app.openapi()
    description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    app.openapi = lambda: description  # type: ignore[method-assign]
