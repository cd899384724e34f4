"""What `jaxir speculate` does not time: a tree's rows, copying, long keys, and llama.cpp's speculation.

python scripts/bench/speculation_speed.py TARGET.gguf [--llama-cpp FOLDER --draft DRAFT.gguf --prompts FILE]
"""

import argparse
import json
import statistics
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from servers import llama_server, serving

import jaxir
from jaxir.evaluate.speculation import runs

KEYS = [
    "customer_account_identifier",
    "shipping_address_postal_code",
    "preferred_contact_method",
    "number_of_previous_orders",
    "is_eligible_for_free_delivery",
]
VALUES = ["A17", "90210", "email", 4, True]
TO_COPY = "\n".join(
    f"def {name}(items):\n    total = 0\n    for item in items:\n"
    f"        total += item.{name} * item.quantity\n    return total\n"
    for name in ("price", "weight", "volume")
)


def row_costs(llm: jaxir.LLM, held: int = 256) -> dict[int, float]:
    """Milliseconds to score a chain of so many rows and commit it; for one row, of an ordinary step."""

    def verify(model: jaxir.Model, state: jaxir.State, tokens: jax.Array) -> tuple[jax.Array, jaxir.State]:
        if (rows := tokens.shape[1]) == 1:
            return jaxir.forward(model, state, tokens)
        logits, state = jaxir.forward(model, state, tokens, parents=np.arange(rows) - 1)
        return logits, jaxir.commit(model, state, np.zeros(1, np.int32))

    step, ids = jax.jit(verify, donate_argnums=1), np.arange(held, dtype=np.int32)[None]
    _, state = jaxir.forward(llm.model, jaxir.init_state(llm.model, 1, 2 * held), ids, last=1)
    times: dict[int, list[float]] = {rows: [] for rows in (1, 2, 4, 8, 16)}
    for _ in range(12):
        for rows, seconds in times.items():
            start = time.perf_counter()
            _, state = jax.block_until_ready(step(llm.model, state, ids[:, :rows]))
            seconds.append(time.perf_counter() - start)
    return {rows: 1000 * statistics.median(seconds[1:]) for rows, seconds in times.items()}


def ratio(llm: jaxir.LLM, prompt: str, **keywords: Any) -> str:
    """Tokens a second beside free, plain decoding of the same prompt: the median of three pairs."""
    ids, ratios = runs.encode(llm, runs.Case("", "", prompt), raw=False), []
    for _ in range(4):  # the first compiles, and prefills
        pair = [runs.run(llm, ids, max_tokens=128, **each) for each in (keywords, {"draft": False})]
        fast, plain = (len(request.completion.tokens) / seconds for request, seconds in pair)
        ratios.append(fast / plain)
    usage = pair[0][0].chunks[-1].usage
    return f"{statistics.median(ratios[1:]):.2f} times, {usage.completion_tokens} tokens in {usage.passes}"


def peer(llm: jaxir.LLM, options: argparse.Namespace) -> Iterator[str]:
    """Without a draft, speed hardly depends on the text, so one plain run serves both temperatures."""
    prompts = [runs.encode(llm, case, raw=False) for case in runs.read_cases(options.prompts, 1)]
    drafting = "-md", options.draft, "--spec-type", "draft-simple"
    command = llama_server(options.llama_cpp, options.target)
    with serving(*command) as plain, serving(*command, *drafting) as drafted:
        variants = {"plain": (plain, 0), "greedy": (drafted, 0), "at 0.8": (drafted, 0.8)}
        totals = {name: np.zeros(2) for name in variants}
        for ids in prompts:
            for name, (address, temperature) in variants.items():
                body = {
                    "prompt": ids,
                    "n_predict": options.tokens,
                    "temperature": temperature,
                    "top_k": 0,
                    "top_p": 1,
                    "min_p": 0,
                }
                with urllib.request.urlopen(f"{address}/completion", json.dumps(body).encode()) as reply:
                    timings = json.load(reply)["timings"]
                totals[name] += timings["predicted_n"], timings["predicted_ms"] / 1000
    rates = {name: tokens / seconds for name, (tokens, seconds) in totals.items()}
    return (
        f"llama.cpp, {name}: {rate:.1f} tokens/s, {rate / rates['plain']:.2f} times"
        for name, rate in rates.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument(
        "--llama-cpp", type=Path, help="a checkout, built in its build folder: time only that"
    )
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--prompts", type=Path, help="of which the first of each category is used")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    llm = jaxir.load(options.target)
    if options.llama_cpp:
        print(*peer(llm, options), sep="\n")
        return

    costs = row_costs(llm)
    print("rows:", ", ".join(f"{rows} in {ms:.1f} ms ({ms / costs[1]:.2f})" for rows, ms in costs.items()))
    print(
        "copying:",
        ratio(
            llm, f"Rename `total` to `result` in this code, and give all of it.\n\n{TO_COPY}", draft="ngram"
        ),
    )
    types = {str: "string", int: "integer", bool: "boolean"}
    properties = {key: {"type": types[type(value)]} for key, value in zip(KEYS, VALUES, strict=True)}
    schema = {"type": "object", "properties": properties, "required": KEYS, "additionalProperties": False}
    prompt = f"Write this customer as JSON, with the keys {', '.join(KEYS)}: {VALUES}"
    print("long keys:", ratio(llm, prompt, schema=schema))


if __name__ == "__main__":
    main()
