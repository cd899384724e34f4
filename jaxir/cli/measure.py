"""`jaxir bench` and `jaxir conformance`."""

import json
import statistics
import sys
from functools import partial
from typing import Annotated

from typer import Option

from jaxir.cli.options import Loader, loader, with_options
from jaxir.evaluate import speed
from jaxir.evaluate.conformance import serve

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@with_options(load=loader)
def bench(
    load: Loader,
    prefill: Annotated[int, Option("--prefill", "-p", min=1, help="Tokens in the timed prompt.")] = 512,
    decode: Annotated[int, Option("--decode", "-n", min=1, help="Tokens to generate.")] = 128,
    batch: Annotated[int, Option(min=1, help="Sequences to decode together.")] = 1,
    repeats: Annotated[int, Option("--repeats", "-r", min=1, help="Timed runs, after one to warm up.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode, in tokens a second."""
    llm = load()
    timers = {
        "prefill": partial(speed.prefill_rate, llm, min(prefill, llm.ctx - 1)),
        "decode": partial(speed.decode_rate, llm, decode, batch),
    }
    rates = {name: [timer() for _ in range(1 + repeats)][1:] for name, timer in timers.items()}
    if as_json:
        print(json.dumps(rates))
        return
    for name, runs in rates.items():
        print(f"{name:8}{statistics.median(runs):9.1f} tokens/s  ({min(runs):.1f} to {max(runs):.1f})")


def conformance() -> None:
    """Speak the IR conformance suite's adapter protocol on standard input and output."""
    serve(sys.stdin.buffer, sys.stdout)
