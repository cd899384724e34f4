"""Decode beside streaming, and beside the rate at which memory can be read at that moment.

python scripts/bench/decode_share.py model.gguf ...

On a shared host that rate drifts within seconds, so many short runs alternate.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import jaxir
from jaxir import host
from jaxir.evaluate.speed import bytes_per_step, host_probe, seconds

_PROBE_BYTES, _PROBE_PASSES = 2**30, 8


def measure(path: Path, tokens: int, rounds: int) -> None:
    llm, keywords = jaxir.load(path), {"max_tokens": tokens, "ignore_eos": True}
    with host_probe(host.thread_count(), _PROBE_BYTES) as read:
        works = [
            partial(llm.generate, [1], **keywords),
            lambda: [read() for _ in range(_PROBE_PASSES)],
            lambda: list(llm.stream([1], **keywords)),
        ]
        whole, probe, streamed = np.array([list(map(seconds, works)) for _ in range(1 + rounds)][1:]).T
    bandwidth = _PROBE_BYTES * _PROBE_PASSES / probe
    figures = {
        "GB/s": bandwidth / 1e9,
        "share": tokens * bytes_per_step(llm.model) / whole / bandwidth,
        "streaming": whole / streamed,
    }
    print(
        path.name,
        *(f"{name} {np.median(a):.3f} ({a.min():.2f} to {a.max():.2f})" for name, a in figures.items()),
        sep=", ",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    for path in given.models:
        measure(path, given.tokens, given.rounds)


if __name__ == "__main__":
    main()
