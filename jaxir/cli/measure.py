"""`jaxir bench` and `jaxir conformance`."""

import gc
import json
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import jax
from typer import Option

from jaxir.api.llm import LLM
from jaxir.cli.options import Loader, loader, with_options
from jaxir.convert.tasks import GENERATE
from jaxir.engine.memory import DeniedError
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.evaluate import speed, synthetic
from jaxir.evaluate.conformance import serve

Report = dict[str, Any]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@with_options(load=loader)
def bench(
    load: Loader,
    prefill: Annotated[int, Option("--prefill", "-p", min=1, help="Tokens in the timed prompt.")] = 512,
    decode: Annotated[int, Option("--decode", "-n", min=1, help="Tokens to generate.")] = 128,
    batch: Annotated[int, Option(min=1, help="Sequences to decode together.")] = 1,
    repeats: Annotated[int, Option("--repeats", "-r", min=1, help="Timed runs, after one to warm up.")] = 3,
    made_up: Annotated[bool, Option("--synthetic", help="Time a random model of Llama 8B's shape.")] = False,
    type: Annotated[
        str | None, Option(help="With --synthetic: a storage type, or Q4_K_M. [default: Q8_0]")
    ] = None,
    compare: Annotated[
        bool | None,
        Option(help="Time the kernels, plain XLA and bf16. [default: with --synthetic on an accelerator]"),
    ] = None,
    bandwidth: Annotated[
        float | None,
        Option(min=0.1, help="With --synthetic: GB/s of memory, over all devices. [default: as measured]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode, in tokens a second."""
    for name, value in (("--bandwidth", bandwidth), ("--type", type)):
        if value is not None and not made_up:
            raise JaxirError(f"{name} applies only to --synthetic")
    if made_up:
        if load.args != (GENERATE.default,):
            raise JaxirError("--synthetic makes its own model; leave out --model")
        load = partial(load.func, synthetic.checkpoint(synthetic.LLAMA_8B, type or "Q8_0"), **load.keywords)
    chosen = load.keywords["backend"] or load.keywords["weights"]
    if compare and chosen:
        raise JaxirError("--compare chooses the back ends and the weights; leave out --backend and --weights")
    if compare is None:  # on a CPU, plain XLA would take many times as long as the kernels
        compare = made_up and not chosen and jax.default_backend() != "cpu"
    peak = bandwidth * 1e9 if bandwidth else None

    def measure(llm: LLM) -> Report:
        nonlocal peak
        timers = {
            "prefill": partial(speed.prefill_rate, llm, min(prefill, llm.ctx - 1)),
            "decode": partial(speed.decode_rate, llm, decode, batch),
        }
        report: Report = {name: [timer() for _ in range(1 + repeats)][1:] for name, timer in timers.items()}
        if made_up:
            peak, size = peak or speed.memory_bandwidth(llm.model), speed.bytes_per_step(llm.model)
            share = size * statistics.median(report["decode"]) / batch / peak
            report |= {"bytes_per_step": size, "bandwidth": peak, "bandwidth_share": share}
        return report

    if not compare:
        report = measure(load())
        print(json.dumps(report) if as_json else "\n".join(_lines(report)))
        return
    reports = list(_compared(load, measure))
    print(json.dumps(reports[0] | {"settings": reports}) if as_json else "\n".join(_table(reports)))


def _compared(load: Loader, measure: Callable[[LLM], Report]) -> Iterator[Report]:
    """One model is in memory at a time. Where the device has no kernels, the first is plain XLA already."""

    def run(**keywords: str) -> Report:
        gc.collect()
        llm = load(**keywords)
        return {"backend": llm.model.backend.name, "weights": keywords["weights"]} | measure(llm)

    yield (best := run(weights="packed"))
    for weights in ("bf16",) if best["backend"] == "xla" else ("packed", "bf16"):
        try:
            yield run(backend="xla", weights=weights)
        except DeniedError as error:
            warnings.warn(
                f"plain XLA with {weights} weights is left out: {error}", JaxirWarning, stacklevel=1
            )


def _lines(report: Report) -> Iterator[str]:
    for name in ("prefill", "decode"):
        runs = report[name]
        yield f"{name:8}{statistics.median(runs):9.1f} tokens/s  ({min(runs):.1f} to {max(runs):.1f})"
    if "bandwidth" in report:
        yield (
            f"decode reads {report['bytes_per_step'] / 1e9:.2f} GB of weights a step: "
            f"{report['bandwidth_share']:.0%} of {report['bandwidth'] / 1e9:,.1f} GB/s"
        )


def _table(reports: list[Report]) -> Iterator[str]:
    peak = reports[0].get("bandwidth")
    rows = [["back end", "weights", "prefill tokens/s", "decode tokens/s"]]
    rows[0] += ["GB a step", f"of {peak / 1e9:,.1f} GB/s"] if peak else []
    for each in reports:
        rates = [f"{statistics.median(each[name]):,.1f}" for name in ("prefill", "decode")]
        memory = [f"{each['bytes_per_step'] / 1e9:.2f}", f"{each['bandwidth_share']:.0%}"] if peak else []
        rows.append([each["backend"], each["weights"], *rates, *memory])
    for row in rows:
        yield "  ".join(cell.rjust(len(heading)) for cell, heading in zip(row, rows[0], strict=True))


def conformance() -> None:
    """Speak the IR conformance suite's adapter protocol on standard input and output."""
    serve(sys.stdin.buffer, sys.stdout)
