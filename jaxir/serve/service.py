"""What the routes for the language model do."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from functools import partial
from typing import cast

from fastapi import Request, Response

from jaxir.api.chat import chat_prompt
from jaxir.api.llm import LLM
from jaxir.api.openai_format import Call, Json
from jaxir.api.scoring import Pairs
from jaxir.engine.request import Request as EngineRequest
from jaxir.errors import JaxirError
from jaxir.pacing import pace
from jaxir.schema.grammar import COMPILER
from jaxir.serve.calls import Generation, adapter_named, check_sizes
from jaxir.serve.compiler import Compiler
from jaxir.serve.dialects.writer import Writer
from jaxir.serve.images import ImageDecoder
from jaxir.serve.metrics import Metrics
from jaxir.serve.places import Places
from jaxir.serve.replies import event_stream, long_reply, reply
from jaxir.serve.route_bodies import DetokenizeBody, ScoreBody, TokenizeBody
from jaxir.serve.settings import Settings
from jaxir.serve.worker import Job, Worker


class Service:
    def __init__(self, llm: LLM, settings: Settings, places: Places, metrics: Metrics) -> None:
        _ = llm.tokenizer  # a model without one is refused here, not by every request
        if settings.name in llm.adapters:
            raise JaxirError(f"the adapter {settings.name!r} has the model's own name; give it another")
        llm._engine.limit(settings.max_batch, settings.grammar_rows)
        self.llm, self.name, self.settings = llm, settings.name, settings
        self.worker, self._places, self.metrics = Worker(llm._engine), places, metrics
        self.compiles_later = not settings.compile_first and llm._engine.has_free_twins
        metrics.watch(llm._engine)
        self._compiler = Compiler(places.turns, settings.grammar_rows)
        if vision := llm._prompts.vision:
            vision.open = ImageDecoder(places.turns, vision.tiling)

    def warm(self) -> None:
        """Compile what the server waits for: all, or what one request without a schema needs."""
        if self.compiles_later:
            self.llm.warm(1, schemas=False)
        else:
            self.llm.warm(self.settings.max_batch)

    def warm_the_rest(self) -> None:
        """On another thread than the worker's, which it does not hold up."""
        self.llm._warm(self.llm._engine.twin(), self.settings.max_batch, schemas=True, keywords={})

    async def generate(self, request: Request, call: Call, writer: type[Writer]) -> Response:
        arrived, generation = time.monotonic(), Generation(self.llm, self.settings, call, writer)
        async with AsyncExitStack() as stack:
            job = await stack.enter_async_context(self._running(request, generation.size, generation.prepare))
            events = self._events(request, generation, job, arrived if call.streams else None)
            if call.streams:
                return event_stream(events, stack.pop_all(), writer.names_events, generation.writer.failure)
            async for _ in events:
                pass
            if "logprobs" in call.keywords:
                return await self._places.aside(request, lambda: long_reply(generation.body()))
        return reply(generation.body())

    async def count_tokens(self, request: Request, call: Call) -> Response:
        def answer() -> Response:
            check_sizes(call, self.settings.max_schema_bytes)
            ids = chat_prompt(self.llm._prompts, call.prompts[0], **call.keywords)
            return reply({"input_tokens": len(ids)})

        with self._places.take(1, needs_model=False):
            return await self._places.aside(request, answer)

    async def score(self, request: Request, body: ScoreBody) -> Response:
        if len(body.continuations) > self.settings.max_n:
            raise JaxirError(f"there may be at most {self.settings.max_n} continuations")
        found, adapter = list[Pairs](), adapter_named(body.model, self.llm, self.settings)

        def prepare() -> list[EngineRequest]:
            pairs = [(body.context, each) for each in body.continuations]
            found.append(Pairs(self.llm._prompts, pairs, "continuations", adapter))
            return list(found[0].requests)

        async with self._running(request, 1, prepare) as job:
            async for _ in job.updates():
                pass
        return reply({"scores": list(map(asdict, found[0].scores()))})

    async def tokenize(self, request: Request, body: TokenizeBody) -> Response:
        def encode() -> list[int]:
            lexicon = self.llm.model.lexicon
            if messages := cast("list[Json] | None", body.messages):
                return lexicon.template.encode(messages, add_generation_prompt=body.add_generation_prompt)
            if body.prompt is None:
                raise JaxirError("this request needs 'prompt' or 'messages'")
            add_bos = body.add_special_tokens and lexicon.tokenizer.adds_bos
            return lexicon.tokenizer.encode(body.prompt, add_bos=add_bos, special=True)

        def answer() -> Response:
            tokens = encode()
            return long_reply({"tokens": tokens, "count": len(tokens), "max_model_len": self.llm.ctx})

        with self._places.take(1, needs_model=False):
            return await self._places.aside(request, answer)

    async def detokenize(self, request: Request, body: DetokenizeBody) -> Response:
        def answer() -> Response:
            ids = self.llm._prompts.ids(body.tokens, "tokens")
            pace(len(ids))
            return reply({"prompt": self.llm.tokenizer.decode(ids)})

        with self._places.take(1, needs_model=False):
            return await self._places.aside(request, answer)

    def tokenizer_info(self) -> Response:
        tokenizer = self.llm.tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer._vocabulary.token_id("eos")}
        return reply(
            {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
        )

    def card(self) -> Json:
        limited = {"configured_model_len": self.llm.admission.configured_ctx} if self.llm.admission else {}
        return {"max_model_len": self.llm.ctx, **limited}

    @asynccontextmanager
    async def _running(
        self, request: Request, size: int, prepare: Callable[[], list[EngineRequest]]
    ) -> AsyncIterator[Job]:
        """A job that stops when the block is left, or when the client hangs up."""
        with self._places.take(size):
            COMPILER.set(self._compiler)  # for this request's task, and the thread that works for it
            job = Job(await self._places.aside(request, prepare))
            watcher = asyncio.ensure_future(request.receive())  # after the body, only a hang-up can come
            watcher.add_done_callback(lambda _: job.cancel())
            self.worker.submit(job)
            try:
                yield job
            finally:
                watcher.cancel()

    async def _events(
        self, request: Request, generation: Generation, job: Job, arrived: float | None
    ) -> AsyncIterator[list[Json]]:
        yield generation.first_events()
        async for update in job.updates():
            if arrived:
                self.metrics.first_token.observe(time.monotonic() - arrived)
                arrived = None
            for _, chunk in update:
                if chunk.usage:
                    self.metrics.count(chunk.usage)
            if any(generation.owes_echo(index) for index, _ in update):  # which is as long as a prompt
                for index, chunk in update:
                    yield await self._places.aside(request, partial(generation.add, index, chunk))
            else:
                yield [event for index, chunk in update for event in generation.add(index, chunk)]
            await asyncio.sleep(0)  # the updates that waited for a slow reader would hold the loop
        yield generation.last_events()
