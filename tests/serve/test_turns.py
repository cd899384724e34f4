"""Costly preparation gives way to cheap preparation. Events order these tests, and no clock."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
from fastapi import Request
from PIL import Image

from jaxir import JaxirError, SchemaError
from jaxir.media.vision.tiling import Tiling
from jaxir.media.whisper.results import Transcript
from jaxir.pacing import cached_property, pace
from jaxir.schema import Grammar, building, json_value, regex, repeat, sequence, until
from jaxir.serve import compiler, images, media
from jaxir.serve.places import Places
from jaxir.serve.route_bodies import RecordingForm
from jaxir.serve.settings import HttpError
from jaxir.serve.turns import Turns
from tests.support.listeners import babble, encoded


def aside(turns, function, is_abandoned=lambda: False):
    return asyncio.run(turns.run(function, 0, is_abandoned))


def test_cheap_work_passes_costly_work_which_runs_one_at_a_time():
    turns, log = Turns(8), []
    begun, announcing, release = threading.Event(), threading.Event(), threading.Event()

    def first():
        pace(10**7)
        begun.set()
        release.wait()
        log.append("first")

    def second():
        announcing.set()
        pace(10**7)
        log.append("second")

    with ThreadPoolExecutor() as clients:
        clients.submit(aside, turns, first)
        begun.wait()
        clients.submit(aside, turns, second)
        announcing.wait()
        aside(turns, lambda: [pace(1000) for _ in range(100)] and log.append("cheap"))
        release.set()
    assert log == ["cheap", "first", "second"]


def test_work_stops_when_its_client_has_gone():
    done = []
    with pytest.raises(HttpError, match="hung up"):
        aside(Turns(1), lambda: [done.append(pace(1)) for _ in range(9)], lambda: len(done) == 3)
    assert len(done) == 3


def test_a_schema_compiles_the_same_in_another_process_and_cheap_ones_do_not_wait_for_it(monkeypatch):
    monkeypatch.setattr(compiler, "_STEPS_HERE", 5_000)
    monkeypatch.setattr(compiler, "_STEPS_APART", (6_000, 10**6))
    compile = compiler.Compiler(turns := Turns(4), most_rows=2_000)
    value = json_value({"properties": {"é": {"format": "date"}, "b": {"maximum": 7}}}, closed=True)
    syntax = sequence(until("<a>", value), repeat(regex(",[a-z]")))
    with ThreadPoolExecutor() as clients, compile._workers[0][1]:  # as if another were being compiled
        costly = clients.submit(aside, turns, lambda: compile(syntax, False))
        assert len(aside(turns, lambda: compile(json_value({"type": "null"}), True)).table) > 4
        assert not costly.done()
    assert np.array_equal(costly.result().table, building.compile_syntax(syntax, False).table)

    late = {"type": "object", "properties": {"a": {"format": "date"}, "b": {"uniqueItems": "yes"}}}
    with pytest.raises(SchemaError) as here:
        Grammar.from_schema(late)
    with pytest.raises(SchemaError) as apart:
        aside(turns, lambda: compile(json_value(late), True))
    assert str(apart.value) == str(here.value)
    with pytest.raises(JaxirError, match="this server allows 2,000"):
        aside(turns, lambda: compile("a" * 3000, True))
    for *_, worker in compile._workers:
        worker.stop()


def test_a_large_image_is_decoded_the_same_in_another_process(monkeypatch):
    monkeypatch.setattr(images, "_PIXELS_HERE", 100)
    decode = images.ImageDecoder(turns := Turns(1), tiling := Tiling(8, 32))
    pixels = np.random.default_rng(0).integers(0, 256, (50, 70, 4), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    image, size = aside(turns, lambda: decode(file.getvalue()))
    assert (image.tobytes(), size) == (tiling.open(pixels)[0].tobytes(), (70, 50))
    assert decode._worker._process
    with pytest.raises(JaxirError, match="truncated or corrupt"):
        aside(turns, lambda: decode(file.getvalue()[:999]))
    decode._worker.stop()


def test_a_short_recording_passes_long_ones_that_wait():
    def stream(samples, rate, **_):
        heard.append(len(samples) // rate)
        return iter([Transcript((), "en", heard[-1])])

    async def transcribe(seconds):
        request = Request({"type": "http", "state": {"size": 0}}, asyncio.Event().wait)
        return await service.transcribe(
            request, RecordingForm(file=encoded(babble(seconds), 16000, "wav", "pcm_s16le"))
        )

    async def main():
        long = asyncio.ensure_future(transcribe(40))
        await transcribe(2)
        service._long.release()
        await long

    heard, places = [], Places(4)
    service = media.Listening(
        SimpleNamespace(stream=stream), "a", SimpleNamespace(max_audio_seconds=99), places
    )
    places.ready, service._long = True, asyncio.Semaphore(0)  # as if all its room were taken
    asyncio.run(main())
    assert heard == [2, 40]


def test_a_property_that_waits_for_its_turn_keeps_no_other_object_waiting():
    both = Barrier(2, timeout=60)

    class Costly:
        @cached_property
        def place(self):
            return both.wait()

    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(lambda each: each.place, [Costly(), Costly()])) == [0, 1]
