"""Time jaxir and llama.cpp in alternating runs, with equal threads. Use an otherwise idle machine.

python scripts/compare_llama_cpp.py --llama-bench llama.cpp/build/bin/llama-bench model.gguf ...
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import jaxir
from jaxir import host
from jaxir.convert.gguf_reader import read_gguf
from jaxir.evaluate.speed import decode_rate, prefill_rate


def memory_bandwidth(threads: int) -> float:
    """The most bytes a second that the threads read, in eight passes over 2 GiB."""
    shares, seconds = np.ones((threads, 2**28 // threads), np.uint64), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            list(pool.map(np.max, shares))  # vectorised, and without the interpreter's lock
            seconds.append(time.perf_counter() - start)
    return shares.nbytes / min(seconds)


def bytes_per_token(path: Path) -> int:
    """A decode step reads every weight, but only a row of an embedding that is not also the head."""
    tensors = read_gguf(path).tensors
    skipped = {"position_embd.weight", *(["token_embd.weight"] if "output.weight" in tensors else [])}
    return sum(tensor.nbytes for name, tensor in tensors.items() if name not in skipped)


def peer_rates(command: Sequence[str]) -> list[float]:
    """Prefill and decode, each after llama-bench's own warm-up."""
    tests = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return [next(test["avg_ts"] for test in tests if test[size]) for size in ("n_prompt", "n_gen")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--llama-bench", required=True, help="the binary, with any flags of its own")
    parser.add_argument("--threads", type=int, default=host.thread_count())
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    os.environ["JAXIR_NUM_THREADS"] = str(given.threads)
    sizes = ["-t", given.threads, "-p", given.prefill, "-n", given.decode, "-r", 1, "-o", "json"]

    bandwidth = memory_bandwidth(given.threads)
    print(
        f"{given.threads} threads read {bandwidth / 1e9:.1f} GB/s. Median tokens/s, {given.rounds} rounds:\n"
    )
    print(
        "| File | Work | jaxir | llama.cpp | Ratio (range) | Share of bandwidth |\n|---|---|---|---|---|---|"
    )
    for path in given.models:
        llm, rounds = jaxir.load(path), []
        command = [*shlex.split(given.llama_bench), "-m", str(path), *map(str, sizes)]
        llm.generate([0] * given.prefill, max_tokens=2)
        for _ in range(given.rounds):
            rounds.append(
                [[prefill_rate(llm, given.prefill), decode_rate(llm, given.decode)], peer_rates(command)]
            )
        for work, (ours, theirs) in zip(("prefill", "decode"), np.transpose(rounds), strict=True):
            ratios, medians = ours / theirs, [statistics.median(rates) for rates in (ours, theirs)]
            shares = " and ".join(f"{rate * bytes_per_token(path) / bandwidth:.0%}" for rate in medians)
            print(
                f"| {path.name} | {work} | {medians[0]:.1f} | {medians[1]:.1f} "
                f"| {statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) "
                f"| {shares if work == 'decode' else ''} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
