"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import jaxir
from jaxir.api.openai_format import CHAT_URL, COMPLETIONS_URL, Json
from jaxir.convert.tasks import EMBED, GENERATE, SPEAK, TRANSCRIBE, Task
from jaxir.errors import JaxirError
from jaxir.serve.access import guard
from jaxir.serve.bodies import read_form, read_json
from jaxir.serve.description import media_bodies, text_bodies
from jaxir.serve.media import Embedding, Listening, Speaking
from jaxir.serve.models import Served
from jaxir.serve.replies import as_http_error, refusal, reply
from jaxir.serve.service import Service
from jaxir.serve.settings import HttpError

Reader = Callable[[Request], Awaitable[Json]]
Handler = Callable[[Any, Request, Json], Awaitable[Response]]


def make_app(served: Served, on_loopback: bool) -> FastAPI:
    """There are no documentation pages, which would load scripts from elsewhere."""
    settings = served.settings
    app = FastAPI(
        title="jaxir", version=jaxir.__version__, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    guard(app, settings.access, on_loopback)
    llm = served.services[GENERATE].llm if GENERATE in served.services else None
    described = media_bodies() | (text_bodies(llm.model.plan.vocab, llm.ctx, settings.max_n) if llm else {})
    plain = partial(read_json, places=served.places, most=settings.max_body_bytes)
    pictured = partial(plain, with_images=settings.max_upload_bytes)
    upload = partial(read_form, places=served.places, most=settings.max_upload_bytes)

    def post(route: str, task: Task, handle: Handler, read: Reader = plain) -> None:
        name, is_served = route.strip("/").replace("/", "_"), task in served.services

        @app.post(route, openapi_extra=described.get(route), name=name, include_in_schema=is_served)
        async def endpoint(request: Request) -> Response:
            try:
                response = await handle(served.service(task), request, await read(request))
            except Exception as error:
                response = refusal(as_http_error(error))
            served.metrics.requests.labels(route, response.status_code).inc()
            return response

    post(CHAT_URL, GENERATE, Service.generate, pictured if llm and llm.can_see else plain)
    post(COMPLETIONS_URL, GENERATE, Service.generate)
    post("/score", GENERATE, Service.score)
    post("/tokenize", GENERATE, Service.tokenize)
    post("/detokenize", GENERATE, Service.detokenize)
    post("/v1/embeddings", EMBED, Embedding.embed)
    post("/v1/audio/transcriptions", TRANSCRIBE, Listening.transcribe, upload)
    post("/v1/audio/translations", TRANSCRIBE, partial(Listening.transcribe, translate=True), upload)
    post("/v1/audio/speech", SPEAK, Speaking.speak)

    shared = {"object": "model", "created": int(time.time()), "owned_by": "jaxir"}
    cards = [{"id": each.name, **shared, **each.card()} for each in served.services.values()]

    @app.get("/v1/models")
    async def models() -> Response:
        return reply({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if card := next((each for each in cards if each["id"] == name), None):
            return reply(card)
        names = ", ".join(repr(each["id"]) for each in cards)
        return refusal(HttpError(404, "model_not_found", f"this server has only {names}"))

    @app.get("/tokenizer_info", include_in_schema=bool(llm))
    async def tokenizer_info() -> Response:
        """What lm-evaluation-harness asks before it uses /tokenize."""
        try:
            return served.service(GENERATE).tokenizer_info()
        except JaxirError as error:
            return refusal(as_http_error(error))

    @app.get("/health")
    async def health() -> Response:
        return reply({"status": "ok"}) if served.places.ready else reply({"status": "warming up"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(served.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return reply(
            HttpError(error.status_code, "invalid_route", error.detail).body,
            error.status_code,
            dict(error.headers or {}),
        )

    return app
