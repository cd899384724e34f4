"""Time jaxir, llama.cpp and ik_llama.cpp in alternating runs, with equal threads. Use an idle machine.

python scripts/bench/compare_llama_cpp.py --llama-bench llama.cpp/build/bin/llama-bench \\
    --ik ik_llama.cpp/build/bin --json speed.json --plot speed.svg model.gguf ...

It prints a Markdown table. A size of 0 leaves that work out.
"""

import argparse
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from comparison_report import File, Results, plot, table

import jaxir
from jaxir import host
from jaxir.api.llm import LLM
from jaxir.evaluate.speed import PROBE_BYTES, bytes_per_step, decode_rate, host_bandwidth, prefill_rate
from jaxir.files import replacing

Rates = Iterator[tuple[str, float]]
"""Tokens a second, by the name of the work."""


@dataclass(frozen=True)
class Sizes:
    threads: int
    prefill: int
    decode: int
    batch: int
    held: int


@dataclass(frozen=True)
class Peer:
    name: str
    bench: Sequence[str]
    batched_flags: Sequence[str] = ()

    @property
    def batched(self) -> Path:
        return Path(self.bench[0]).with_name("llama-batched-bench")

    def rates(self, path: Path, sizes: Sizes) -> Rates:
        """Each after the tool's own warm-up."""
        common = ["-m", path.absolute(), "-t", sizes.threads]
        done = run(*self.bench, *common, "-p", sizes.prefill, "-n", sizes.decode, "-r", 1, "-o", "json")
        # ik_llama.cpp prints messages of its own amid the JSON.
        for prompt, rate in re.findall(r'"n_prompt": (\d+).*?"avg_ts": ([\d.]+)', done.stdout, re.DOTALL):
            yield "prefill" if int(prompt) else "decode", float(rate)
        for work, prompt, sequences in (("batch", 1, sizes.batch), ("held", sizes.held, 1)):
            if prompt and sequences:
                cells = sequences * -(-(prompt + sizes.decode) // 256) * 256
                shape = ["-c", cells, "-npp", prompt, "-ntg", sizes.decode, "-npl", sequences]
                done = run(self.batched, *self.batched_flags, *common, *shape)
                rows = [line for line in (done.stderr + done.stdout).splitlines() if line.count("|") == 11]
                header, *_, last = ([cell.strip() for cell in row.split("|")] for row in rows)
                yield work, float(last[header.index("S_TG t/s")])


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = list(map(str, command))
    with tempfile.TemporaryDirectory() as folder:  # for the logs that some tools leave behind
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{done.stderr[-2000:]}")
    return done


def own_rates(llm: LLM, sizes: Sizes) -> Rates:
    """Every prompt is new from its first token on, so no cache can serve it."""

    def prompt(length: int) -> list[int]:
        return np.random.default_rng().integers(llm.model.plan.vocab, size=length).tolist()

    def rate(decode: Callable[..., object]) -> float:
        start = time.perf_counter()
        decode(max_tokens=sizes.decode, ignore_eos=True)
        return sizes.decode / (time.perf_counter() - start)

    if sizes.prefill:
        yield "prefill", prefill_rate(llm, sizes.prefill)
    yield "decode", decode_rate(llm, sizes.decode)
    yield "stream", rate(lambda **keywords: list(llm.stream(prompt(1), **keywords)))
    if sizes.batch:
        yield "batch", decode_rate(llm, sizes.decode, sizes.batch)
    if sizes.held:
        with llm.session() as session:
            session.generate(prompt(sizes.held - 2), max_tokens=2, ignore_eos=True)
            yield "held", rate(session.generate)


def measure(path: Path, peers: Sequence[Peer], rounds: Sequence[Sizes]) -> File:
    first = rounds[0]
    llm = jaxir.load(path, ctx=first.held + first.decode + first.prefill if first.held else None)
    list(own_rates(llm, replace(first, decode=2, held=0)))  # compiles the programs
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, sizes in enumerate(rounds, 1):
        print(f"{path.name}: round {number} of {len(rounds)}", file=sys.stderr, flush=True)
        engines = {"jaxir": own_rates(llm, sizes)} | {peer.name: peer.rates(path, sizes) for peer in peers}
        for engine, measured in engines.items():
            for work, rate in measured:
                rates[work][engine].append(rate)
    return File(name=path.stem, bytes_per_token=bytes_per_step(llm.model), rates=rates)


def parse() -> tuple[argparse.Namespace, list[Peer]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="GGUF files")
    add("--llama-bench", required=True, help="the binary and any flags; llama-batched-bench lies beside it")
    add("--ik", type=Path, help="the folder of ik_llama.cpp's binaries, which run with -rtr")
    add("--threads", type=int, default=host.thread_count())
    add("--prefill", type=int, default=512, help="tokens in the prompt")
    add("--decode", type=int, default=128, help="new tokens in each sequence, at least 1")
    add("--batch", type=int, default=8, help="sequences that decode together")
    add("--held", type=int, default=4096, help="tokens held before a decode")
    add("--held-files", default="*", help="a pattern for the files that get that slow test")
    add("--held-rounds", type=int, help="the rounds that include it; all by default")
    add("--rounds", type=int, default=5)
    add("--json", type=Path, help="where to write every measurement, after each file")
    add("--plot", type=Path, help="where to draw the medians")
    given = parser.parse_args()

    binary, *flags = shlex.split(given.llama_bench)
    peers = [Peer("llama.cpp", [str(Path(shutil.which(binary) or binary).absolute()), *flags])]
    if given.ik:
        peers.append(Peer("ik_llama.cpp", [str(given.ik.absolute() / "llama-bench"), "-rtr", "1"], ["-rtr"]))
    needed = [*given.models, *(Path(peer.bench[0]) for peer in peers)]
    needed += [peer.batched for peer in peers if given.batch or given.held]
    if missing := [path for path in needed if not path.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    if min(given.rounds, given.decode, given.threads) < 1:
        parser.error("--rounds, --decode and --threads must be at least 1")
    if given.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install 'jaxir[plot]'")
    return given, peers


def main() -> None:
    given, peers = parse()
    os.environ["JAXIR_NUM_THREADS"] = str(given.threads)
    sizes = Sizes(given.threads, given.prefill, given.decode, given.batch, given.held)
    results = Results(version=1, sizes=asdict(sizes), bandwidth=0, files=[])
    for path in given.models:
        results["bandwidth"] = max(results["bandwidth"], host_bandwidth(given.threads, PROBE_BYTES))
        holding = given.rounds if given.held_rounds is None else given.held_rounds
        holding *= path.match(given.held_files)
        rounds = [sizes if n < holding else replace(sizes, held=0) for n in range(given.rounds)]
        results["files"].append(measure(path, peers, rounds))
        if given.json:
            with replacing(given.json) as temporary:
                temporary.write_text(json.dumps(results, indent=1))
    print(*table(results), sep="\n")
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
