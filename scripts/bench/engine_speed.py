"""Measure what the engine adds to a model's own time, beside another checkout of jaxir, in alternating runs.

python scripts/bench/engine_speed.py 360M-Q8_0.gguf [--recurrent Qwen3.5-0.8B.gguf] [--against CHECKOUT]

Run it from the checkout, on an otherwise idle machine. Its tiny model comes from the tests.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[2]
LONG = {"ignore_eos": True}
RNG = np.random.default_rng(0)

Work = Callable[[], int]
"""It gives the tokens that it ran."""


def ids(llm: Any, count: int) -> list[int]:
    return RNG.integers(min(llm.model.plan.vocab, 20_000), size=count).tolist()


def prefill(llm: Any) -> int:
    llm.generate(ids(llm, 512), max_tokens=1)
    return 512


def score(llm: Any) -> int:
    lengths = [10 + n % 21 for n in range(63)]
    llm.score([(ids(llm, length), ids(llm, 1)) for length in lengths])
    return sum(lengths)


def generate(llm: Any, sequences: int, tokens: int) -> int:
    llm.generate_batch([ids(llm, 1) for _ in range(sequences)], max_tokens=tokens, **LONG)
    return sequences * tokens


def stream(llm: Any, tokens: int) -> int:
    return len(list(llm.stream(ids(llm, 1), max_tokens=tokens, **LONG)))


def cases(options: argparse.Namespace) -> dict[str, Work]:
    import jaxir

    found: dict[str, Work] = {}
    if options.model:
        llm = jaxir.load(options.model)
        found["prefill of 512"], found["scoring 10 to 30 tokens"] = partial(prefill, llm), partial(score, llm)
        for count, tokens in ((1, 64), (32, 16), (128, 16)):
            found[f"{count} at once"] = partial(generate, llm, count, tokens)
    if options.recurrent:
        llm = jaxir.load(options.recurrent)
        found["recurrent"], found["recurrent, streamed"] = (
            partial(generate, llm, 1, 64),
            partial(stream, llm, 64),
        )
    for ctx in (512, 32_768):
        found[f"tiny, 256 at once, ctx {ctx:,}"] = partial(
            generate, jaxir.load(options.tiny, ctx=ctx), 256, 128
        )
    return found


def work_for_the_parent(options: argparse.Namespace) -> None:
    found = cases(options)
    print(json.dumps(list(found)), flush=True)
    for name in sys.stdin:
        start = time.perf_counter()
        print(found[name.strip()]() / (time.perf_counter() - start), flush=True)


def compare(checkouts: list[Path], tiny: Path, options: argparse.Namespace) -> None:
    command = [sys.executable, __file__, *sys.argv[1:], "--tiny", str(tiny)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers: Any = [
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(each)}, **pipes) for each in checkouts
    ]

    def rate(worker: Any, name: str) -> float:
        print(name, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    names, *_ = [json.loads(each.stdout.readline()) for each in workers]
    print("Tokens a second:", " and ".join(map(str, checkouts)) + "; their ratio")
    names = [name for name in names if re.search(options.only, name)]
    _, *rounds = (
        {name: [rate(each, name) for each in workers] for name in names} for _ in range(1 + options.rounds)
    )
    for name in names:
        runs = [each[name] for each in rounds]
        rates = (f"{statistics.median(each):>12,.1f}" for each in zip(*runs, strict=True))
        ratios = [run[0] / run[-1] for run in runs]
        print(
            f"{name:32}",
            *rates,
            f"  {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        )
    for each in workers:
        each.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?")
    parser.add_argument("--recurrent", help="a model with recurrent state")
    parser.add_argument("--against", type=Path, help="a checkout with its kernels built")
    parser.add_argument("--rounds", type=int, default=5, help="after one that compiles")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases")
    parser.add_argument("--tiny", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tiny:
        return work_for_the_parent(options)
    sys.path.append(str(ROOT))
    from tests.support import models

    with tempfile.TemporaryDirectory() as folder:
        tiny = models.write_llama(
            Path(folder, "tiny.gguf"), layers=1, width=32, metadata={"llama.context_length": np.uint32(2**15)}
        )
        return compare([ROOT, *filter(None, [options.against])], tiny, options)


if __name__ == "__main__":
    main()
