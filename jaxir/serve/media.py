"""What the routes for embeddings and audio do."""

import asyncio
import base64
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, nullcontext
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fastapi import Request, Response

from jaxir.api.openai_format import Json
from jaxir.checks import check_integer
from jaxir.errors import JaxirError
from jaxir.media.embedding.batches import plan_batches
from jaxir.media.embedding.embedder import Embedder, unit_vectors
from jaxir.media.embedding.texts import checked_texts
from jaxir.media.recordings import RATE, TooLongError, open_recording
from jaxir.media.speak import speech
from jaxir.media.whisper.formats import FORMATS
from jaxir.media.whisper.results import Transcript
from jaxir.pacing import pace
from jaxir.serve.places import Places
from jaxir.serve.replies import event_stream, hung_up, long_reply, reply
from jaxir.serve.route_bodies import EmbeddingBody, RecordingForm, SpeechBody
from jaxir.serve.settings import Settings

if TYPE_CHECKING:
    from jaxir.media.speak.speaker import Speaker
    from jaxir.media.whisper.transcriber import Transcriber

T = TypeVar("T")
Model = TypeVar("Model", Embedder, "Transcriber", "Speaker")

MAX_INPUTS = 2_048
_AT_ONCE = 4  # long requests for one model that take turns; more would only hold memory
_SHORT_TEXTS, _SHORT_SECONDS, _SHORT_CHARACTERS = 16, 30, 500  # a request within these waits for none


class _Turns(Generic[Model]):
    """A model with a thread of its own. Work comes in steps, so that a long request lets short ones by."""

    def __init__(self, model: Model, name: str, settings: Settings, places: Places) -> None:
        self.model: Model = model
        self.name, self._settings, self._places = name, settings, places
        self._thread, self._long = ThreadPoolExecutor(1, name), asyncio.Semaphore(_AT_ONCE)

    def warm(self) -> None:
        self.model.warm()

    def card(self) -> Json:
        return {}

    async def _step(self, request: Request, work: Callable[[], T]) -> T:
        if await request.is_disconnected():
            raise hung_up()
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _steps(self, request: Request, items: Iterator[T]) -> AsyncIterator[T]:
        while (item := await self._step(request, lambda: next(items, None))) is not None:
            yield item


class Embedding(_Turns[Embedder]):
    def card(self) -> Json:
        return {"max_model_len": self.model.max_tokens}

    async def embed(self, request: Request, body: EmbeddingBody) -> Response:
        as_base64 = body.encoding_format == "base64"
        width, rows = body.dimensions or self.model.dimensions, list[Json]()
        check_integer("dimensions", width, 1, self.model.dimensions)
        read = partial(self._read, body.input, body.truncate)
        with self._places.take(1):
            sequences = await self._places.aside(request, read)
            async with self._long if len(sequences) > _SHORT_TEXTS else nullcontext():
                async for part in self._steps(request, self._rows(sequences, width, as_base64)):
                    rows += part
                rows.sort(key=lambda row: row["index"])
                usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, sequences)))
                whole = {"object": "list", "model": self.name, "data": rows, "usage": usage}
                return await self._places.aside(request, partial(long_reply, whole))

    def _read(self, given: Any, truncate: bool) -> list[list[int]]:
        if not 0 < len(texts := checked_texts(given)) <= MAX_INPUTS:
            raise JaxirError(f"input must have from 1 to {MAX_INPUTS:,} texts, not {len(texts):,}")
        sequences = [each.ids for each in self.model._read(texts, truncate)]
        opening, closing = self.model._reader.framing
        for number, ids in enumerate(sequences, 1):  # some clients send the ids of OpenAI's tokenizer
            if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
                raise JaxirError(
                    f"the ids of text {number:,} are not this model's own, which begin with {opening} and "
                    f"end with {closing}; send text, as LangChain does with check_embedding_ctx_length=False"
                )
        return sequences

    def _rows(self, sequences: list[list[int]], width: int, as_base64: bool) -> Iterator[list[Json]]:
        for _, indices in plan_batches(list(map(len, sequences))):
            vectors = self.model.embed([sequences[index] for index in indices]).vectors
            if width < self.model.dimensions:
                vectors = unit_vectors(vectors[:, :width])
            written = [
                base64.b64encode(v.astype("<f4").tobytes()).decode() if as_base64 else v.tolist()
                for v in vectors
            ]
            yield [
                {"object": "embedding", "index": n, "embedding": v}
                for n, v in zip(indices, written, strict=True)
            ]


class Listening(_Turns["Transcriber"]):
    async def transcribe(self, request: Request, form: RecordingForm, translate: bool = False) -> Response:
        format, keywords = form.response_format, form.given("language", "prompt", "temperature")
        most = self._settings.max_audio_seconds

        def begin(seconds: float) -> Iterator[Transcript]:
            samples = open_recording(form.file, max_seconds=seconds)
            return self.model.stream(samples, RATE, translate=translate, **keywords)

        def begin_long() -> Iterator[Transcript]:
            """The first window goes through the whole recording, for its loudest point."""
            windows = begin(most)
            return chain([next(windows)], windows)

        async with AsyncExitStack() as stack:
            stack.enter_context(self._places.take(1))
            try:
                windows = await self._places.aside(request, partial(begin, min(most, _SHORT_SECONDS)))
            except TooLongError:
                await stack.enter_async_context(self._long)
                windows = await self._places.aside(request, begin_long)
            parts = self._steps(request, windows)
            if form.stream:
                return event_stream(_deltas(parts), stack.pop_all())
            whole = Transcript.of([part async for part in parts])
        if format == "json":
            return reply({"text": whole.text})
        if format == "verbose_json":
            return reply(_verbose(whole, translate, form.temperature))
        return Response(FORMATS[format](whole), media_type="text/vtt" if format == "vtt" else "text/plain")


class Speaking(_Turns["Speaker"]):
    async def speak(self, request: Request, body: SpeechBody) -> Response:
        text, format, keywords = body.input, body.response_format, body.given("speed", "noise", "seed")
        is_long = len(text) > _SHORT_CHARACTERS
        with self._places.take(1):
            async with self._long if is_long else nullcontext():
                sentences = await self._step(request, lambda: self.model.stream(text, **keywords))
                parts = [part async for part in self._steps(request, sentences)]
                data = await self._places.aside(request, partial(_encoded, parts, format))
        return Response(data, media_type=speech.FORMATS[format].media_type)


def _encoded(parts: list[speech.Speech], format: str) -> bytes:
    pace(sum(len(part.samples) for part in parts) // 4)
    return speech.Speech.of(parts).encode(format)


async def _deltas(parts: AsyncIterator[Transcript]) -> AsyncIterator[list[Json]]:
    text = ""
    async for part in parts:
        delta = "".join(segment.text for segment in part.segments)
        if delta := delta if text else delta.lstrip():
            text += delta
            yield [{"type": "transcript.text.delta", "delta": delta}]
    yield [{"type": "transcript.text.done", "text": text.rstrip()}]


def _verbose(transcript: Transcript, translate: bool, temperature: float) -> Json:
    segments = [
        {
            "id": number,
            "seek": round(100 * each.start),
            "start": each.start,
            "end": each.end,
            "text": each.text,
            "tokens": each.tokens,
            "temperature": temperature,
            "avg_logprob": each.logprob,
            "compression_ratio": len(data := each.text.encode()) / len(zlib.compress(data)),
            "no_speech_prob": each.no_speech,
        }
        for number, each in enumerate(transcript.segments)
    ]
    return {
        "task": "translate" if translate else "transcribe",
        "language": transcript.language or "",
        "duration": transcript.seconds,
        "text": transcript.text,
        "segments": segments,
    }
