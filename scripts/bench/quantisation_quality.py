"""Sets jaxir's GGUF files beside llama-quantize's, by their KL divergence as llama-perplexity measures it.

    python scripts/bench/quantisation_quality.py LLAMA_CPP/build/bin F16.gguf calibration.txt held-out.txt \\
        WORK --peer q4_0 q4_k_m --calibrated q4_0 q4_k_m 95MB --plain q4_k_m --plot quality.png

WORK keeps every file and figure, so nothing is made twice. The plot has a panel for each model in it.
"""

import argparse
import json
import re
import subprocess
import time
from pathlib import Path

from jaxir import host
from jaxir.convert import to_gguf

WAYS = {
    "peer": "llama-quantize, with an importance matrix",
    "calibrated": "jaxir --calibrate",
    "imatrix": "jaxir --imatrix",
    "peer-plain": "llama-quantize",
    "plain": "jaxir",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("programs", "model", "calibration", "text", "work"):
        parser.add_argument(name, type=Path)
    for way, label in WAYS.items():
        parser.add_argument(
            f"--{way}", nargs="+", default=[], metavar="TYPE", help=f"{label}: types, or sizes"
        )
    parser.add_argument("--chunks", default="16", help="windows of 512 tokens to score")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    (folder := given.work / given.model.stem).mkdir(parents=True, exist_ok=True)
    for way in WAYS:
        for goal in getattr(given, way.replace("-", "_")):
            if not (result := folder / f"{way}.{goal}.json").exists():
                path, started = result.with_suffix(".gguf"), time.monotonic()
                make(given, way, goal, path)
                figures = {"seconds": round(time.monotonic() - started), "bytes": path.stat().st_size}
                result.write_text(
                    json.dumps({"way": way, "goal": goal, **figures, **divergence(given, path)})
                )
            print(result.read_text(), flush=True)
    if given.plot:
        plot(given.work, given.plot)


def run(given: argparse.Namespace, program: str, *arguments: object) -> str:
    command = [given.programs / program, *map(str, arguments)]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout.decode(errors="replace")


def make(given: argparse.Namespace, way: str, goal: str, path: Path) -> None:
    imatrix, threads = path.with_name("imatrix.gguf"), host.thread_count()
    if way in ("peer", "imatrix") and not imatrix.exists():
        options = (
            "-m",
            given.model,
            "-f",
            given.calibration,
            "-o",
            imatrix,
            "-c",
            512,
            "-t",
            threads,
            "--no-ppl",
        )
        run(given, "llama-imatrix", *options)
    if way.startswith("peer"):
        run(
            given,
            "llama-quantize",
            *["--imatrix", imatrix] * (way == "peer"),
            given.model,
            path,
            goal,
            threads,
        )
        return
    to_gguf(
        given.model,
        path,
        **{"size" if goal[0].isdigit() else "type": goal},
        calibrate=given.calibration if way == "calibrated" else None,
        imatrix=imatrix if way == "imatrix" else None,
    )


def divergence(given: argparse.Namespace, path: Path) -> dict[str, float]:
    logits = path.with_name("logits")
    options = (
        "-c",
        512,
        "-b",
        512,
        "--chunks",
        given.chunks,
        "-t",
        host.thread_count(),
        "--kl-divergence-base",
        logits,
    )
    if not logits.exists():
        run(given, "llama-perplexity", "-m", given.model, "-f", given.text, *options)
    log = run(given, "llama-perplexity", "-m", path, "--kl-divergence", *options)
    found = re.search(r"Mean +KLD: +(\S+) \S+ +(\S+)", log)
    assert found, log
    return {"kl": float(found[1]), "error": float(found[2])}


def plot(work: Path, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    folders = sorted(each for each in work.iterdir() if each.is_dir())
    figure = Figure((4 * len(folders), 4.2), layout="constrained")
    for folder, panel in zip(folders, figure.subplots(1, len(folders), squeeze=False)[0], strict=True):
        results = sorted(
            (json.loads(each.read_text()) for each in folder.glob("*.json")), key=lambda r: r["bytes"]
        )
        for way, marker, colour in (("peer", "s", "grey"), ("calibrated", "o", "tab:blue")):
            own = [(r["bytes"] / 1e6, r["kl"], r["goal"]) for r in results if r["way"] == way]
            panel.plot([x for x, _, _ in own], [y for _, y, _ in own], marker, color=colour, label=WAYS[way])
            for number, (x, y, goal) in enumerate(own):
                label = "--size" if goal[0].isdigit() else goal.upper()
                offset = 4, -8 if number % 2 else 3  # below and above in turn, so neighbours keep apart
                panel.annotate(label, (x, y), offset, textcoords="offset points", fontsize=7, color=colour)
        panel.set(title=folder.name.removesuffix("-F16"), xlabel="MB", yscale="log", xmargin=0.25)
        panel.yaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5, 7)), minor_formatter=NullFormatter())
        panel.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    figure.axes[0].set_ylabel("KL divergence from F16, in nats a token")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
