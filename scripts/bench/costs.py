"""Measure what should not grow: start-up, peak memory, compile time with depth, and a step with length.

python scripts/bench/costs.py model.gguf

Run it from the checkout, on an otherwise idle machine. Its synthetic models come from the tests.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

sys.path.append(str(Path(__file__).parents[2]))

import jaxir
from jaxir.evaluate.speed import decode_rate
from tests.reference import documents
from tests.support.models import write_document

WARM_STARTS = 15


def start_up(model: Path, folder: Path) -> None:
    command = [sys.executable, "-m", "jaxir", "run", "-m", str(model), "-n", "64", "Why is the sky blue?"]
    # An installed package has its bytecode. A checkout would otherwise be compiled at every start.
    environment, runs = os.environ | {"JAXIR_CACHE": str(folder), "PYTHONDONTWRITEBYTECODE": ""}, []
    for _ in range(1 + WARM_STARTS):
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
        )
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        runs.append((seconds, (peak - model.stat().st_size) / 1e6))
    for label, (times, rests) in (("cold", np.transpose(runs[:1])), ("warm", np.transpose(runs[1:]))):
        print(
            f"{label}: {np.median(times):.2f} s to a token ({times.min():.2f} to {times.max():.2f}), "
            f"{rests.max():.0f} MB at peak beyond the file"
        )


def step_by_capacity(model: Path) -> None:
    llms = [jaxir.load(model, ctx=256, cache_bytes=2**24), jaxir.load(model)]
    rates = np.median([[decode_rate(llm, 64) for llm in llms] for _ in range(10)][1:], axis=0)
    for llm, rate in zip(llms, rates, strict=True):
        print(f"context {llm.ctx:,}: {rate:.1f} tokens/s")


def compile_by_depth(folder: Path) -> None:
    def seconds(path: Path) -> float:
        model = jaxir.load(path).model
        state = jaxir.init_state(model, 1, 16)
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(jaxir.forward).lower(model, state, np.zeros((1, 4), np.int32)).compile()
        return time.perf_counter() - start

    for kind in documents.DEEP_KINDS:
        paths = [folder / f"{kind} {layers}.gguf" for layers in (8, 64)]
        for path, layers in zip(paths, (8, 64), strict=True):
            write_document(path, documents.deep(kind, layers))
        shallow, deep = np.min([list(map(seconds, paths)) for _ in range(5)], axis=0)
        print(f"{kind}: 8 layers compile in {shallow:.2f} s, 64 in {deep:.2f} s ({deep / shallow:.2f} times)")


def recurrent_step_by_length(folder: Path) -> None:
    document = documents.deep("recurrent", 64)
    document["model"]["ctx"] = 2**16
    write_document(folder / "recurrent.gguf", document)
    session = jaxir.load(folder / "recurrent.gguf").session()
    for length in (100, 60_000):
        session.forward([1] * (length - len(session)), last=0)
        session.generate([1], max_tokens=1)
        start = time.perf_counter()
        session.generate(max_tokens=2000)
        print(f"recurrent, after {length:,} tokens: {(time.perf_counter() - start) / 2:.3f} ms a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file with a chat template")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        start_up(model, Path(folder))
        step_by_capacity(model)
        compile_by_depth(Path(folder))
        recurrent_step_by_length(Path(folder))


if __name__ == "__main__":
    main()
