"""What each route does."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from jaxir.api import openai_format
from jaxir.api.llm import LLM
from jaxir.api.openai_format import Json
from jaxir.api.scoring import Pairs
from jaxir.engine.work import Work
from jaxir.errors import JaxirError
from jaxir.serve.calls import Generation
from jaxir.serve.guards import Places, reply
from jaxir.serve.metrics import Metrics
from jaxir.serve.settings import HttpError, Settings
from jaxir.serve.worker import Job, Worker, internal_error

T = TypeVar("T")


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, JaxirError):
        return HttpError(400, openai_format.error_object(error)["code"], str(error))
    return error if isinstance(error, HttpError) else internal_error(error)


class Service:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm, self.settings = llm, settings
        self.worker = Worker(llm._scheduler)
        self._places = Places(settings.max_batch + settings.max_queue)
        self.metrics = Metrics(llm._scheduler, lambda: self._places.taken)
        # Schemas may take seconds to compile, so they have threads of their own.
        self._threads = {costly: ThreadPoolExecutor(4, f"prepare-{costly}") for costly in (False, True)}

    async def generate(self, request: Request, body: Json) -> Response:
        arrived, generation = (
            time.monotonic(),
            Generation(self.llm, self.settings, request.scope["route"].path, body),
        )
        async with AsyncExitStack() as stack:
            job = await stack.enter_async_context(
                self._running(request, generation.size, generation.prepare, generation.has_grammar)
            )
            events = self._events(generation, job, arrived)
            if generation.streams:
                held = stack.pop_all()  # the background task covers a stream that is never begun
                return StreamingResponse(
                    _stream(events, held),
                    media_type="text/event-stream",
                    headers={"Cache-Control": "no-cache"},
                    background=BackgroundTask(held.aclose),
                )
            async for _ in events:
                pass
        return reply(generation.body())

    async def score(self, request: Request, body: Json) -> Response:
        continuations, found = body.get("continuations"), list[Pairs]()
        if (
            not isinstance(continuations, list)
            or not 0 < len(continuations) <= self.settings.max_n
            or "context" not in body
        ):
            raise JaxirError(
                f"/score needs a context, and a list of 1 to {self.settings.max_n} continuations"
            )

        def prepare() -> list[Work]:
            found.append(
                Pairs(self.llm._prompts, [(body["context"], each) for each in continuations], "continuations")
            )
            return list(found[0].works)

        async with self._running(request, 1, prepare, costly=False) as job:
            async for _ in job.updates():
                pass
        return reply({"scores": list(map(asdict, found[0].scores()))})

    async def tokenize(self, _: Request, body: Json) -> Response:
        def encode() -> list[int]:
            lexicon = self.llm.model.lexicon
            if "messages" in body:
                return lexicon.template.encode(openai_format.read_messages(body["messages"]))
            add_bos = lexicon.tokenizer.adds_bos and body.get("add_special_tokens") is not False
            return lexicon.tokenizer.encode(body.get("prompt"), add_bos=add_bos, special=True)  # type: ignore[arg-type]

        with self._places.take(1):
            tokens = await self._aside(encode)
        return reply({"tokens": tokens, "count": len(tokens), "max_model_len": self.llm.ctx})

    async def detokenize(self, _: Request, body: Json) -> Response:
        with self._places.take(1):
            return reply(
                {
                    "prompt": await self._aside(
                        lambda: self.llm.tokenizer.decode(self.llm._prompts.ids(body.get("tokens"), "tokens"))
                    )
                }
            )

    async def _aside(self, function: Callable[[], T], costly: bool = False) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads[costly], function)

    @asynccontextmanager
    async def _running(
        self, request: Request, size: int, prepare: Callable[[], list[Work]], costly: bool
    ) -> AsyncIterator[Job]:
        """A job that stops when the block is left, or when the client hangs up."""
        if not self.worker.ready:
            raise HttpError(503, "warming_up", "the model is still being compiled")
        with self._places.take(size):
            job = Job(await self._aside(prepare, costly))
            watcher = asyncio.ensure_future(request.receive())  # after the body, only a hang-up can come
            watcher.add_done_callback(lambda _: job.cancel())
            self.worker.submit(job)
            try:
                yield job
            finally:
                watcher.cancel()

    async def _events(
        self, generation: Generation, job: Job, arrived: float | None
    ) -> AsyncIterator[list[Json]]:
        async for update in job.updates():
            if arrived and generation.streams:
                self.metrics.first_token.observe(time.monotonic() - arrived)
                arrived = None
            for _, chunk in update:
                if chunk.usage:
                    self.metrics.count(chunk.usage)
            yield [event for index, chunk in update for event in generation.add(index, chunk)]
        yield generation.last_events()


async def _stream(events: AsyncIterator[list[Json]], held: AsyncExitStack) -> AsyncIterator[str]:
    """One write for each burst. Once the status is sent, a failure can only be an event."""
    async with held:
        try:
            async for batch in events:
                yield "".join(f"data: {json.dumps(event, allow_nan=False)}\n\n" for event in batch)
        except Exception as error:
            yield f"data: {json.dumps(as_http_error(error).body)}\n\n"
        yield "data: [DONE]\n\n"
