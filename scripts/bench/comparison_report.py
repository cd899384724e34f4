"""The table and the plot of compare_llama_cpp.py's measurements."""

from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import TypedDict

import numpy as np

from jaxir.files import replacing

_TITLES = {
    "decode": "Decode, one sequence",
    "prefill": "Prefill of {prefill:,} tokens",
    "batch": "Decode, {batch} sequences",
    "held": "Decode with {held:,} tokens held",
}


class File(TypedDict):
    name: str
    bytes_per_token: int
    rates: dict[str, dict[str, list[float]]]
    """Tokens a second in each round, by work and engine."""


class Results(TypedDict):
    version: int
    sizes: dict[str, int]
    bandwidth: float
    files: list[File]


def table(results: Results) -> Iterator[str]:
    engines = list(results["files"][0]["rates"]["decode"])
    header = ["Work", "File", *engines, *(f"Beside {peer}" for peer in engines[1:]), "Share of bandwidth"]
    yield (
        f"{results['sizes']['threads']} threads read {results['bandwidth'] / 1e9:.1f} GB/s. "
        "Median tokens a second, and the median ratio with its range:\n"
    )
    yield _row(header)
    yield "|---" * len(header) + "|"
    for work, title, files in _works(results):
        for file in files:
            rates = [median(file["rates"][work][engine]) for engine in engines]
            ratios = [_describe(_ratios(file, work, peer)) for peer in engines[1:]]
            shares = [f"{rate * file['bytes_per_token'] / results['bandwidth']:.0%}" for rate in rates]
            share = ", ".join(shares) if work == "decode" else ""
            yield _row([title, file["name"], *(f"{rate:,.1f}" for rate in rates), *ratios, share])
        means = [geometric_mean(median(_ratios(file, work, peer)) for file in files) for peer in engines[1:]]
        yield _row(
            [title, "Geometric mean", *[""] * len(engines), *(f"**{mean:.2f}**" for mean in means), ""]
        )
    streaming = [
        np.divide(file["rates"]["stream"]["jaxir"], file["rates"]["decode"]["jaxir"])
        for file in results["files"]
    ]
    yield f"\nStreaming runs at {_describe(np.concatenate(streaming))} times the speed of `generate`."


def plot(results: Results, path: Path) -> None:
    """A panel for each work, with every engine's speed as a multiple of llama.cpp's."""
    from matplotlib.figure import Figure

    works = list(_works(results))
    names = [file["name"] for file in results["files"]]
    figure = Figure(figsize=(1 + 2.6 * len(works), 1.5 + 0.5 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(works), sharey=True, squeeze=False)[0]
    for panel, (work, title, files) in zip(panels, works, strict=True):
        engines = list(files[0]["rates"][work])
        rows = np.array([names.index(file["name"]) for file in files])
        for index, engine in enumerate(engines):
            speeds = [
                median(np.divide(*map(f["rates"][work].__getitem__, (engine, engines[1])))) for f in files
            ]
            height = 0.8 / len(engines)
            bars = panel.barh(rows - 0.4 + (index + 0.5) * height, speeds, height, label=engine)
            panel.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        panel.set_title(title, fontsize=10)
        panel.margins(x=0.15)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    figure.supxlabel("Speed as a multiple of llama.cpp's", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:] or "png", dpi=150)


def _works(results: Results) -> Iterator[tuple[str, str, list[File]]]:
    for work, title in _TITLES.items():
        if files := [file for file in results["files"] if work in file["rates"]]:
            yield work, title.format(**results["sizes"]), files


def _ratios(file: File, work: str, peer: str) -> np.ndarray:
    return np.divide(file["rates"][work]["jaxir"], file["rates"][work][peer])


def _describe(ratios: np.ndarray) -> str:
    spread = f" ({ratios.min():.2f} to {ratios.max():.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}{spread}"


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
