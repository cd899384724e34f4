"""Measure what should not grow: a step with the context or the length, and compile time with depth.

python scripts/bench/costs.py model.gguf

Run it from the checkout, on an otherwise idle machine. Its synthetic models come from the tests.
"""

import argparse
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
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        step_by_capacity(model)
        compile_by_depth(Path(folder))
        recurrent_step_by_length(Path(folder))


if __name__ == "__main__":
    main()
