"""Decode with too many threads, and beside a process that never rests, as a share of the speed that is due.

python scripts/bench/crowded_decode.py model.gguf

Use an idle machine. With one of its N cores taken, (N - 1) / N of the speed is due.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import jaxir
from jaxir import host
from jaxir.evaluate.speed import decode_rate
from jaxir.ops import native


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    given, cores = parser.parse_args(), host.thread_count()
    llm = jaxir.load(given.model)

    def rate(threads: int) -> float:
        os.environ["JAXIR_NUM_THREADS"] = str(threads)
        native.use(native.instruction_sets()[0])
        return decode_rate(llm, given.tokens)

    def beside_another() -> float:
        with subprocess.Popen(
            [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
        ) as other:
            try:
                assert other.stdout
                other.stdout.readline()
                return rate(cores)
            finally:
                other.kill()

    rate(cores)
    free, crowded, sharing = np.transpose(
        [(rate(cores), rate(2 * cores), beside_another()) for _ in range(given.rounds)]
    )
    print(f"{cores} threads: {np.median(free):.1f} tokens/s")
    for name, shares in (
        (f"{2 * cores} threads", crowded / free),
        ("one core taken", sharing / free * cores / max(cores - 1, 1)),
    ):
        print(f"{name}: {np.median(shares):.2f} of what is due ({shares.min():.2f} to {shares.max():.2f})")


if __name__ == "__main__":
    main()
