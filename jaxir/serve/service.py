"""What the routes for the language model do."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from typing import TypeVar

from fastapi import Request, Response

from jaxir.api import openai_format
from jaxir.api.llm import LLM
from jaxir.api.openai_format import Json
from jaxir.api.scoring import Pairs
from jaxir.engine.work import Work
from jaxir.errors import JaxirError
from jaxir.serve.calls import Generation
from jaxir.serve.guards import Places
from jaxir.serve.metrics import Metrics
from jaxir.serve.replies import event_stream, reply
from jaxir.serve.settings import Settings
from jaxir.serve.worker import Job, Worker

T = TypeVar("T")


class Service:
    def __init__(self, llm: LLM, settings: Settings, places: Places, metrics: Metrics) -> None:
        _ = llm.tokenizer  # a model without one is refused here, not by every request
        llm._scheduler.limit(settings.max_batch, settings.grammar_rows)
        self.llm, self.name, self.settings = llm, settings.name, settings
        self.worker, self._places, self.metrics = Worker(llm._scheduler), places, metrics
        metrics.watch(llm._scheduler)
        # Schemas may take seconds to compile, so they have threads of their own.
        self._threads = {costly: ThreadPoolExecutor(4, f"prepare-{costly}") for costly in (False, True)}

    def warm(self) -> None:
        self.llm.warm(self.settings.max_batch)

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
                return event_stream(events, stack.pop_all())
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

        with self._places.take(1, needs_model=False):
            tokens = await self._aside(encode)
        return reply({"tokens": tokens, "count": len(tokens), "max_model_len": self.llm.ctx})

    async def detokenize(self, _: Request, body: Json) -> Response:
        with self._places.take(1, needs_model=False):
            return reply(
                {
                    "prompt": await self._aside(
                        lambda: self.llm.tokenizer.decode(self.llm._prompts.ids(body.get("tokens"), "tokens"))
                    )
                }
            )

    def tokenizer_info(self) -> Response:
        tokenizer = self.llm.tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer._vocabulary.token_id("eos")}
        return reply(
            {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
        )

    def card(self) -> Json:
        limited = {"configured_model_len": self.llm.admission.configured_ctx} if self.llm.admission else {}
        return {"max_model_len": self.llm.ctx, **limited}

    async def _aside(self, function: Callable[[], T], costly: bool = False) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads[costly], function)

    @asynccontextmanager
    async def _running(
        self, request: Request, size: int, prepare: Callable[[], list[Work]], costly: bool
    ) -> AsyncIterator[Job]:
        """A job that stops when the block is left, or when the client hangs up."""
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
