"""Time each media task beside transformers on torch, in alternation, from the input to the result.

python scripts/bench/media_speed.py [embed transcribe describe detect speak]

Run it from the checkout, on an otherwise idle machine, after `make references`. It needs espeak-ng.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer

sys.path.append(str(Path(__file__).parents[2]))

import jaxir
from jaxir.convert.sources import locate
from jaxir.convert.tasks import DESCRIBE, DETECT, EMBED
from jaxir.media.recordings import RATE, open_recording
from tests.support import detectors, listeners, vision

Run = Callable[[], object]
Case = tuple[str, dict[str, Run]]
"""What is done, and by whom. The peer is first."""

_SETTLE_SECONDS = 0.1  # for the other side's threads to stop spinning


def ours(load: Callable[[str], object], source: str, run: Callable[..., object]) -> dict[str, Run]:
    return {"jaxir": partial(run, load(source)), "jaxir, Q8_0": partial(run, load(f"{source}:Q8_0"))}


def embed() -> Iterator[Case]:
    theirs, random = SentenceTransformer(str(locate(EMBED.default)), device="cpu"), np.random.default_rng(0)
    words = listeners.STORY.split()
    mixed = [" ".join(random.choice(words, size)) for size in np.geomspace(4, 180, 128).astype(int)]
    for name, groups in (("128 texts of 4 to 180 words", [mixed]), ("64 short texts in turn", mixed[:64])):
        runs = ours(jaxir.load_embedder, EMBED.default, lambda model, g=groups: list(map(model.embed, g)))
        yield name, {"sentence-transformers": lambda g=groups: list(map(theirs.encode, g)), **runs}


def transcribe() -> Iterator[Case]:
    samples = open_recording(jaxir.load_speaker().speak(listeners.STORY, speed=0.85, seed=1))
    for source in ("openai/whisper-tiny", "openai/whisper-base"):
        # Given the language, since transformers would run its encoder once more to detect it.
        theirs = partial(listeners.Reference(locate(source)).segments, samples, language="en")
        runs = ours(jaxir.load_transcriber, source, lambda it: it.transcribe(samples, RATE, language="en"))
        yield f"{source}, {len(samples) / RATE:.0f} s", {"transformers": theirs, **runs}


def describe() -> Iterator[Case]:
    theirs, shades = vision.Reference(locate(DESCRIBE.default)), count()

    def messages() -> list[dict]:
        """No two images are the same, so nothing is found in the prefix cache."""
        image = Image.fromarray(skimage.data.chelsea()).resize((700, 300))
        image.putpixel((0, 0), (next(shades), 0, 0))
        return vision.asking(image, "Describe this image in detail.")

    def generate() -> object:
        return theirs.model.generate(**theirs.inputs(messages()), min_new_tokens=32, max_new_tokens=32)

    runs = ours(
        jaxir.load, DESCRIBE.default, lambda llm: llm.chat(messages(), max_tokens=32, ignore_eos=True)
    )
    yield "700 by 300 pixels, 32 tokens", {"transformers": generate, **runs}


def detect() -> Iterator[Case]:
    image, detector = Image.fromarray(skimage.data.coffee()), jaxir.load_detector()
    with tempfile.TemporaryDirectory() as scratch:
        theirs = partial(detectors.found_by, *detectors.published(locate(DETECT.default), Path(scratch)))
        runs = {"transformers": partial(theirs, image, 0.9), "jaxir": partial(detector.detect, image)}
        yield "600 by 400 pixels", runs


def speak() -> Iterator[Case]:
    say = partial(jaxir.load_speaker().speak, listeners.STORY, seed=1)
    yield f"{say().seconds:.1f} s of speech", {"jaxir": say}


def seconds(run: Run) -> float:
    time.sleep(_SETTLE_SECONDS)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    tasks = {task.__name__: task for task in (embed, transcribe, describe, detect, speak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(tasks))
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    given = parser.parse_args()
    torch.set_grad_enabled(False)
    for task in given.tasks:
        for name, runs in tasks[task]():
            times = np.array([list(map(seconds, runs.values())) for _ in range(1 + given.rounds)])[1:]
            for who, own in zip(runs, times.T, strict=True):
                ratios = times[:, 0] / own
                spread = f"{np.median(ratios):.2f} times ({ratios.min():.2f} to {ratios.max():.2f})"
                print(f"{task}, {name}: {who} {np.median(own):.3f} s, {spread}", flush=True)


if __name__ == "__main__":
    main()
