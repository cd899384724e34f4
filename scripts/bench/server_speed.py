"""Times streaming clients against `jaxir serve` and llama-server, beside the engine without HTTP.

python scripts/bench/server_speed.py MODEL.gguf --llama-cpp FOLDER
"""

import argparse
import json
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from servers import llama_server, serving

import jaxir


def stream(address: str, tokens: int, prompt: list[int]) -> tuple[float, int]:
    """The seconds to the first token, and how many tokens came."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    start = time.perf_counter()
    with urllib.request.urlopen(
        urllib.request.Request(f"{address}/v1/completions", data, {"Content-Type": "application/json"})
    ) as reply:
        reply.readline()
        first, events = time.perf_counter() - start, reply.read().split(b"data: ")
    return first, json.loads(events[-2])["usage"]["completion_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout, built in its build folder")
    for name, default in (
        ("clients", 8),
        ("prompt", 64),
        ("tokens", 128),
        ("rounds", 21),
        ("peer-rounds", 3),
    ):
        parser.add_argument(f"--{name}", type=int, default=default)
    given, rng = parser.parse_args(), np.random.default_rng()
    llm = jaxir.load(given.model)

    def direct(prompts: list[list[int]]) -> list[tuple[float, int]]:
        return [
            (np.nan, len(each.tokens))
            for each in llm.generate_batch(prompts, max_tokens=given.tokens, ignore_eos=True)
        ]

    def through(address: str, prompts: list[list[int]]) -> list[tuple[float, int]]:
        with ThreadPoolExecutor(given.clients) as clients:
            return list(clients.map(partial(stream, address, given.tokens), prompts))

    own = sys.executable, "-m", "jaxir", "serve", "-m", given.model, "--max-batch", given.clients
    own += ("--compile-first",)
    with serving(*own) as ours, serving(*llama_server(given.llama_cpp, given.model, given.clients)) as theirs:
        engines = {
            "llama-server": partial(through, theirs),
            "jaxir serve": partial(through, ours),
            "no HTTP": direct,
        }
        rates, waits = ({name: list[float]() for name in engines} for _ in range(2))
        for number in range(1 + given.rounds):
            for name, run in list(engines.items())[:: -1 if number % 2 else 1]:
                if name == "llama-server" and number > given.peer_rounds:
                    continue
                prompts = rng.integers(100, llm.model.plan.vocab, (given.clients, given.prompt)).tolist()
                start = time.perf_counter()
                firsts, counts = zip(*run(prompts), strict=True)
                rates[name].append(sum(counts) / (time.perf_counter() - start))
                waits[name].append(float(np.median(firsts)))
    for name in engines:
        ratios = np.divide(rates["jaxir serve"][: len(rates[name])], rates[name])[1:]
        rate, wait = (statistics.median(each[name][1:]) for each in (rates, waits))
        print(
            f"{name}: {rate:.0f} tokens/s, first after {wait:.2f} s; "
            f"ours / it: {np.median(ratios):.2f} of {np.sort(ratios).round(2)}"
        )


if __name__ == "__main__":
    main()
