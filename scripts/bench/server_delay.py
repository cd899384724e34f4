"""How long costly requests delay small ones and /health, on a server of tiny random models.

PYTHONPATH=. python scripts/bench/server_delay.py

The models are those of the tests, so it needs what `make test ALL=1` installs.
"""

import argparse
import base64
import io
import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from servers import serving

from tests.support import embedders, listeners, vision

Call = tuple[str, bytes | None, str]
"""A route, a body and its type."""

WORDS = "It was a bright cold morning when we left the village. "


def post(route: str, **body: Any) -> Call:
    return route, json.dumps(body, separators=(",", ":")).encode(), "application/json"


def chat(content: Any = "Hello", schema: Any = None) -> Call:
    shaped = schema and {"type": "json_schema", "json_schema": {"schema": schema}}
    messages = [{"role": "user", "content": content}]
    return post("/v1/chat/completions", messages=messages, max_tokens=8, response_format=shaped)


def image(side: int, mode: str, format: str, **options: Any) -> Call:
    Image.new(mode, (side, side)).save(file := io.BytesIO(), format, **options)
    url = f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"
    return chat([{"type": "image_url", "image_url": {"url": url}}])


def recording(seconds: int, rate: int, container: str, codec: str) -> Call:
    data = listeners.encoded(np.zeros(seconds * rate, np.float32), rate, container, codec)
    head = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    return "/v1/audio/transcriptions", head + data + b"\r\n--cut--\r\n", "multipart/form-data; boundary=cut"


def costly_schema(number: int) -> Any:
    return [
        {"anyOf": [{"pattern": f"^(a|b)*a(a|b){{12}}{number}-{n}$"} for n in range(40)]},
        {"properties": {f"key {number} {n}": True for n in range(900)}},
        {"allOf": [{"properties": {f"{number}-{n}": {"type": "null"}}} for n in range(2500)]},
    ][number % 3]


def loads() -> Iterator[tuple[str, list[Call]]]:
    megabyte = WORDS * (10**6 // len(WORDS))
    yield (
        "Four prompts and four chats of 1 MB",
        [post("/v1/completions", prompt=megabyte), chat(megabyte)] * 4,
    )
    yield "Four texts of 1 MB to /tokenize", [post("/tokenize", prompt=megabyte)] * 4
    yield (
        "Bodies of 30 MB: text, lists, numbers",
        [chat(30 * megabyte), chat([[]] * 10**7), chat([1] * 15 * 10**6)],
    )
    yield "Four bodies of 4 MB of ids", [post("/v1/completions", prompt=[1] * 2 * 10**6)] * 4
    turns = [{"role": "user", "content": "a"}] * 60_000
    yield (
        "60,000 messages to each API",
        [
            post("/v1/chat/completions", messages=turns),
            post("/v1/responses", input=turns),
            post("/v1/messages", messages=turns),
            post("/v1/messages/count_tokens", messages=turns),
        ],
    )
    yield "An 81-megapixel PNG", [image(9000, "RGBA", "PNG", compress_level=1)]
    yield "A 36-megapixel WebP", [image(6000, "RGB", "WEBP", method=0)]
    many, long = (
        post("/v1/embeddings", input=texts, truncate=True) for texts in (["a cat"] * 2048, [megabyte] * 3)
    )
    yield "Embeddings: 2,048 texts five times, and 3 MB", [*[many] * 5, long]
    yield "Five WAV files of 30 MB", [recording(78, 192_000, "wav", "pcm_s16le")] * 5
    yield "Twelve costly schemas", [chat(schema=costly_schema(number)) for number in range(12)]


def ask(address: str, call: Call) -> int:
    route, body, kind = call
    try:
        reply = urllib.request.urlopen(urllib.request.Request(address + route, body, {"Content-Type": kind}))
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        reply.read()
        return reply.status


def probe(
    address: str, small: dict[str, Callable[[], Call]], goes_on: Callable[[], bool]
) -> dict[str, list[float]]:
    """The seconds that each took, in rounds."""
    seconds = {name: list[float]() for name in small}
    while not seconds["/health"] or goes_on():
        for name, make in small.items():
            call, start = make(), time.perf_counter()
            if (status := ask(address, call)) != 200:
                sys.exit(f"the small request {name!r} got {status}")
            seconds[name].append(time.perf_counter() - start)
            time.sleep(0.01)
    return seconds


def beside(address: str, calls: list[Call], small: dict[str, Callable[[], Call]], patience: float) -> Any:
    """The small requests' seconds, and the statuses of the calls that ended meanwhile."""
    statuses, end = list[int](), time.perf_counter() + patience

    def send(call: Call) -> None:
        with suppress(OSError):  # the server is stopped with some still open
            statuses.append(ask(address, call))

    for call in calls:
        threading.Thread(target=send, args=(call,), daemon=True).start()
    seconds = probe(address, small, lambda: len(statuses) < len(calls) and time.perf_counter() < end)
    return seconds, dict(Counter(statuses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patience", type=float, default=15, help="the most seconds to watch one load")
    given, numbers, clip = parser.parse_args(), itertools.count(), recording(1, 16_000, "flac", "flac")
    small: dict[str, Callable[[], Call]] = {
        "/health": lambda: ("/health", None, "text/plain"),
        "chat": chat,
        "new schema": lambda: chat(schema={"properties": {f"key {next(numbers)}": {"type": "string"}}}),
        "embedding": lambda: post("/v1/embeddings", input=WORDS),
        "clip": lambda: clip,
    }
    with tempfile.TemporaryDirectory() as name:
        seeing, bert, whisper = (Path(name) / each for each in ("seeing", "bert", "whisper"))
        vision.write_tiny(seeing, side=512, ctx=32768)
        embedders.save_encoder(bert)
        listeners.save_tiny(whisper)
        models = "-m", seeing, "--embed", bert, "--transcribe", whisper
        options = "--max-batch", 2, "--drain-seconds", 0, "--compile-first"
        with serving(sys.executable, "-m", "jaxir", "serve", *models, *options) as url:
            rounds = itertools.count()
            alone = {k: statistics.median(v) for k, v in probe(url, small, lambda: next(rounds) < 9).items()}
            print("Seconds alone:", ", ".join(f"{name} {each:.3f}" for name, each in alone.items()))
            print(f"{'Worst delay beside':46}", *(f"{name:>10}" for name in small), " Their statuses")
            for title, calls in loads():
                seconds, statuses = beside(url, calls, small, given.patience)
                delays = (f"{max(max(seconds[name]) - alone[name], 0):10.2f}" for name in small)
                print(f"{title:46}", *delays, f" {statuses}", flush=True)


if __name__ == "__main__":
    main()
