"""`jaxir bench` and `jaxir conformance`."""

import json
import statistics
import sys
from functools import partial
from typing import Annotated, Any

from typer import Option

from jaxir.api.llm import LLM
from jaxir.cli.options import Loader, loader, with_options
from jaxir.convert.tasks import GENERATE
from jaxir.errors import JaxirError
from jaxir.evaluate import speed, synthetic
from jaxir.evaluate.conformance import serve

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@with_options(load=loader)
def bench(
    load: Loader,
    prefill: Annotated[int, Option("--prefill", "-p", min=1, help="Tokens in the timed prompt.")] = 512,
    decode: Annotated[int, Option("--decode", "-n", min=1, help="Tokens to generate.")] = 128,
    batch: Annotated[int, Option(min=1, help="Sequences to decode together.")] = 1,
    repeats: Annotated[int, Option("--repeats", "-r", min=1, help="Timed runs, after one to warm up.")] = 3,
    made_up: Annotated[
        bool,
        Option("--synthetic", help="Time a random model of Llama 8B's shape, in Q8_0 or --weights bf16."),
    ] = False,
    bandwidth: Annotated[
        float | None,
        Option(min=0.1, help="With --synthetic: GB/s of memory, over all devices. [default: as measured]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode, in tokens a second."""
    if bandwidth is not None and not made_up:
        raise JaxirError("--bandwidth applies only to --synthetic")
    llm = _load_synthetic(load) if made_up else load()
    timers = {
        "prefill": partial(speed.prefill_rate, llm, min(prefill, llm.ctx - 1)),
        "decode": partial(speed.decode_rate, llm, decode, batch),
    }
    rates = {name: [timer() for _ in range(1 + repeats)][1:] for name, timer in timers.items()}
    memory = _memory_use(llm, statistics.median(rates["decode"]) / batch, bandwidth) if made_up else {}
    if as_json:
        print(json.dumps(rates | memory))
        return
    for name, runs in rates.items():
        print(f"{name:8}{statistics.median(runs):9.1f} tokens/s  ({min(runs):.1f} to {max(runs):.1f})")
    if memory:
        print(
            f"decode reads {memory['bytes_per_step'] / 1e9:.2f} GB of weights a step: "
            f"{memory['bandwidth_share']:.0%} of {memory['bandwidth'] / 1e9:,.1f} GB/s"
        )


def _load_synthetic(load: "partial[LLM]") -> LLM:
    if load.args != (GENERATE.default,):
        raise JaxirError("--synthetic makes its own model; leave out --model")
    return load.func(synthetic.checkpoint(synthetic.LLAMA_8B), **load.keywords)


def _memory_use(llm: LLM, steps_per_second: float, gigabytes_per_second: float | None) -> dict[str, Any]:
    peak = gigabytes_per_second * 1e9 if gigabytes_per_second else speed.memory_bandwidth(llm.model)
    size = speed.bytes_per_step(llm.model)
    return {"bytes_per_step": size, "bandwidth": peak, "bandwidth_share": size * steps_per_second / peak}


def conformance() -> None:
    """Speak the IR conformance suite's adapter protocol on standard input and output."""
    serve(sys.stdin.buffer, sys.stdout)
