"""Time `jaxir run` to its first token, and `jaxir serve` to its first reply, beside starting JAX alone.

python scripts/bench/start_up.py model.gguf

The model needs a chat template. Use an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from servers import serving

from jaxir.evaluate.speed import seconds

QUESTION = "Why is the sky blue?"


def jax_alone() -> float:
    return seconds(lambda: subprocess.run([sys.executable, "-c", "import jax; jax.devices()"], check=True))


def first_token(model: Path, peaks: list[float]) -> float:
    """Adds the process's peak memory to `peaks`, in MB beyond the file."""
    command = [sys.executable, "-m", "jaxir", "run", "-m", str(model), "-n", "16", QUESTION]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout
    if not process.stdout.read(1):
        sys.exit(f"{' '.join(command)} failed")
    taken = time.perf_counter() - start
    process.stdout.read()
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks.append((peak - model.stat().st_size) / 1e6)
    return taken


def first_reply(model: Path, *options: str) -> tuple[float, float]:
    """Seconds on the clock, and of the server's processor time."""
    body = {"model": "any", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 1}
    start = time.perf_counter()
    with serving(sys.executable, "-m", "jaxir", "serve", "-m", model, *options) as address:
        url, headers = f"{address}/v1/chat/completions", {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).close()
        taken, children = time.perf_counter() - start, psutil.Process().children(recursive=True)
        return taken, sum(sum(each.cpu_times()[:2]) for each in children)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    given, peaks = parser.parse_args(), []
    run, serve = partial(first_token, given.model, peaks), partial(first_reply, given.model)
    # An installed package has its bytecode. A checkout would otherwise be compiled at every start.
    os.environ["PYTHONDONTWRITEBYTECODE"] = ""
    with tempfile.TemporaryDirectory() as folder:
        for options in ((), ("--compile-first",)):
            os.environ["JAXIR_CACHE"] = f"{folder}/{len(options)}"
            print("cold serve", *options, "{:.1f} s, {:.1f} of processor time".format(*serve(*options)))
        os.environ["JAXIR_CACHE"] = f"{folder}/run"
        print(f"cold run {run():.1f} s, {peaks.pop():.0f} MB at peak beyond the file")

        def round_of_warm_starts() -> list[float]:
            os.environ["JAXIR_CACHE"] = f"{folder}/run"
            times = [jax_alone(), run()]
            os.environ["JAXIR_CACHE"] = f"{folder}/1"
            return [*times, serve()[0]]

        alone, *warm = np.transpose([round_of_warm_starts() for _ in range(given.rounds)])
    print(f"JAX alone {np.median(alone):.2f} s; warm run {max(peaks):.0f} MB at peak beyond the file")
    for name, times in zip(("run", "serve"), warm, strict=True):
        ratios = np.percentile(times / alone, [50, 0, 100])
        print(
            f"warm {name} {np.median(times):.2f} s, {{:.2f}} times that ({{:.2f}} to {{:.2f}})".format(
                *ratios
            )
        )


if __name__ == "__main__":
    main()
