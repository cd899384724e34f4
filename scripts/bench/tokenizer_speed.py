"""The processor time that a vocabulary takes to load, and to encode a quarter of a megabyte and a whole one.

    python scripts/bench/tokenizer_speed.py TEXT_FILE VOCABULARY ...

Each figure is the least of three runs, in seconds, over all threads. Loading includes reading the file.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jaxir

MEGABYTE = 1_000_000


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def main(text_file: str, *sources: str) -> None:
    prose = Path(text_file).read_bytes()
    if len(prose) < MEGABYTE:
        sys.exit(f"{text_file} must hold a megabyte: text that repeats is easier")
    print(
        "| Vocabulary | Tokens | Load | Text, 0.25 MB | Text, 1 MB | One letter, 0.25 MB | One letter, 1 MB |"
    )
    for source in sources:
        tokenizer = jaxir.load_tokenizer(source)
        figures = [seconds(partial(jaxir.load_tokenizer, source))]
        for data in (prose, b"a" * MEGABYTE):
            texts = (data[:size].decode(errors="ignore") for size in (MEGABYTE // 4, MEGABYTE))
            figures += [seconds(partial(tokenizer.encode, text)) for text in texts]
        cells = [Path(source).stem, f"{len(tokenizer):,}", *(f"{figure:.2f}" for figure in figures)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
