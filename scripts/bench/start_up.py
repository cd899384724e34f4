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
from pathlib import Path

import numpy as np
import psutil
from servers import serving

from jaxir.evaluate.speed import seconds

QUESTION = "Why is the sky blue?"


def environment(cache: Path) -> dict[str, str]:
    """An installed package has its bytecode. A checkout would otherwise be compiled at every start."""
    return os.environ | {"JAXIR_CACHE": str(cache), "PYTHONDONTWRITEBYTECODE": ""}


def jax_alone(cache: Path) -> float:
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    return seconds(lambda: subprocess.run(command, check=True, env=environment(cache)))


def first_token(model: Path, cache: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB beyond the file."""
    command = [sys.executable, "-m", "jaxir", "run", "-m", str(model), "-n", "16", QUESTION]
    start = time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment(cache)
    )
    assert process.stdout
    if not process.stdout.read(1):
        sys.exit(f"{' '.join(command)} failed")
    taken = time.perf_counter() - start
    process.stdout.read()
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return taken, (peak - model.stat().st_size) / 1e6


def first_reply(model: Path, cache: Path, *options: str) -> tuple[float, float]:
    """Seconds on the clock, and of the server's processor time."""
    body = {"model": "any", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 1}
    start = time.perf_counter()
    command = sys.executable, "-m", "jaxir", "serve", "-m", model, *options
    with serving(*command, environment=environment(cache)) as address:
        url, headers = f"{address}/v1/chat/completions", {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).close()
        taken, children = time.perf_counter() - start, psutil.Process().children(recursive=True)
        return taken, sum(sum(each.cpu_times()[:2]) for each in children)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lazy, whole, own = (Path(folder, name) for name in ("lazy", "whole", "run"))
        for cache, options in ((lazy, ()), (whole, ("--compile-first",))):
            times = first_reply(given.model, cache, *options)
            print("cold serve", *options, "{:.1f} s, {:.1f} of processor time".format(*times))
        print("cold run {:.1f} s, {:.0f} MB at peak beyond the file".format(*first_token(given.model, own)))
        rounds = [
            (jax_alone(own), *first_token(given.model, own), first_reply(given.model, whole)[0])
            for _ in range(given.rounds)
        ]
    alone, run, peaks, serve = np.transpose(rounds)
    print(f"JAX alone {np.median(alone):.2f} s; warm run {max(peaks):.0f} MB at peak beyond the file")
    for name, times in (("run", run), ("serve", serve)):
        ratios = "{:.2f} times that ({:.2f} to {:.2f})".format(*np.percentile(times / alone, [50, 0, 100]))
        print(f"warm {name} {np.median(times):.2f} s, {ratios}")


if __name__ == "__main__":
    main()
