"""The routes."""

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import jaxir
from jaxir.api.openai_format import CHAT_URL, COMPLETIONS_URL, Json
from jaxir.serve.description import bodies
from jaxir.serve.guards import RequireKey, read_body, refusal, reply
from jaxir.serve.service import Service, as_http_error
from jaxir.serve.settings import HttpError


def make_app(service: Service) -> FastAPI:
    """There are no documentation pages, which would load scripts from elsewhere."""
    llm, settings = service.llm, service.settings
    app = FastAPI(
        title="jaxir", version=jaxir.__version__, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    if settings.api_key:
        app.add_middleware(RequireKey, key=settings.api_key)
    described = bodies(llm.model.plan.vocab, llm.ctx, settings.max_n)

    def post(route: str, handle: Callable[[Request, Json], Awaitable[Response]]) -> None:
        @app.post(route, openapi_extra=described[route], name=route.strip("/").replace("/", "_"))
        async def endpoint(request: Request) -> Response:
            try:
                response = await handle(request, await read_body(request, settings.max_body_bytes))
            except Exception as error:
                response = refusal(as_http_error(error))
            service.metrics.requests.labels(route, response.status_code).inc()
            return response

    post(CHAT_URL, service.generate)
    post(COMPLETIONS_URL, service.generate)
    post("/score", service.score)
    post("/tokenize", service.tokenize)
    post("/detokenize", service.detokenize)

    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jaxir",
        "max_model_len": llm.ctx,
    }
    if llm.admission:
        card["configured_model_len"] = llm.admission.configured_ctx

    @app.get("/v1/models")
    async def models() -> Response:
        return reply({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return (
            reply(card)
            if name == settings.name
            else refusal(HttpError(404, "model_not_found", f"the model here is {settings.name!r}"))
        )

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """What lm-evaluation-harness asks before it uses /tokenize."""
        tokenizer = llm.tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer._vocabulary.token_id("eos")}
        return reply(
            {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
        )

    @app.get("/health")
    async def health() -> Response:
        return reply({"status": "ok"}) if service.worker.ready else reply({"status": "warming up"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return reply(
            HttpError(error.status_code, "invalid_route", error.detail).body,
            error.status_code,
            dict(error.headers or {}),
        )

    return app
