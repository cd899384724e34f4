"""A comparison as a table, as JSON and as a plot. The first of the models' figures are the reference's."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxir.evaluate.batch.rows import Json
from jaxir.evaluate.reports import markdown_table, plotter
from jaxir.files import replacing
from jaxir.host import describe_bytes

_PANELS_ACROSS = 3


def files_in(folder: Path) -> list[Path]:
    return [folder / name for name in ("comparison.png", "report.json", "report.md")]


def markdown(models: Sequence[Json]) -> str:
    columns = dict(_columns(models))
    rows = [[each["name"], describe_bytes(each["bytes"])] for each in models]
    for row, each in zip(rows, models, strict=True):
        row += ["" if "error" in each else cell(each) for cell in columns.values()]
    return (
        "\n\n".join([markdown_table(["Model", "Size", *columns], rows, aligned=True), *_notes(models)]) + "\n"
    )


def _columns(models: Sequence[Json]) -> Iterator[tuple[str, Callable[[Json], str]]]:
    def shown(pattern: str, *names: str) -> Callable[[Json], str]:
        return lambda each: pattern.format(*map(each.get, names)) if names[0] in each else ""

    yield "Prefill/s", shown("{:,.0f}", "prefill")
    yield "Decode/s", shown("{:,.1f}", "decode")
    if "perplexity" in models[0]:
        yield "Perplexity", shown("{:.3f}", "perplexity")
    if _other_tokens(models):
        yield "Bits a byte", shown("{:.4f}", "bits_per_byte")
    if any("kl_divergence" in each for each in models):
        yield "KL", shown("{:.5f} ± {:.5f}", "kl_divergence", "kl_error")
        yield "Same top", shown("{:.1%}", "top1_agreement")
    for name in models[0]["accuracy"]:
        yield name, lambda each, name=name: _accuracy(each["accuracy"].get(name, {}))  # type: ignore[misc]


def _accuracy(found: Json) -> str:
    if "value" not in found:
        return "none graded"
    if not (change := found["difference"]):
        return f"{found['value']:.1%} ({100 * found['low']:.1f} to {100 * found['high']:.1f})"
    value, low, high = (100 * change[name] for name in ("value", "low", "high"))
    verdict = " worse" * (high < 0) + " better" * (low > 0)
    return f"{found['value']:.1%}, {value:+.1f} ({low:+.1f} to {high:+.1f}){verdict}"


def _other_tokens(models: Sequence[Json]) -> list[str]:
    return [each["name"] for each in models if not each.get("same_tokens", True)]


def _notes(models: Sequence[Json]) -> Iterator[str]:
    reference = models[0]
    tokens = f" Perplexity and KL are over {reference['tokens']:,} tokens." if "tokens" in reference else ""
    yield f"The reference is {reference['name']}. Speeds are in tokens a second.{tokens}"
    if reference["accuracy"]:
        yield (
            "Intervals are at 95%. After each other model's accuracy come the points that it gains on the\n"
            "reference, question by question. Where that interval holds 0, the difference may be chance."
        )
    for name in _other_tokens(models):
        yield f"{name} has another tokenizer, so it has no KL. Compare its bits a byte, not its perplexity."
    for each in models:
        if "error" in each:
            yield f"{each['name']} failed: {each['error']}"
        for found in each.get("accuracy", {}).values():
            if count := found["failed"]:
                yield f"{each['name']}: failed rows ({count:,}) are not counted; see {found['answers']}"


def write(models: Sequence[Json], folder: Path, plots: bool) -> None:
    plot, data, page = files_in(folder)
    with replacing(data) as path:
        path.write_text(as_json(models) + "\n", encoding="utf-8")
    with replacing(page) as path:
        picture = f"\n![Each measure against size]({plot.name})\n" * plots
        path.write_text(f"# Comparison\n\n{markdown(models)}{picture}", "utf-8", "backslashreplace")
    if plots:
        with replacing(plot) as path:
            _figure([each for each in models if "error" not in each]).savefig(path, format="png", dpi=130)


def as_json(models: Sequence[Json]) -> str:
    return json.dumps({"reference": models[0]["name"], "models": models}, indent=2)


def _figure(models: Sequence[Json]) -> Any:
    """A panel for each measure against size, with a colour for each model."""
    panels = dict(_panels(models))
    across = min(len(panels), _PANELS_ACROSS) if len(panels) != 4 else 2
    down = -(-len(panels) // across)
    figure = plotter()(figsize=(4 * across + 2, 3.2 * down), layout="constrained")
    for place, (title, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place, xlabel="Size, GiB")
        axes.set_title(title, parse_math=False, fontsize="medium")
        axes.locator_params("x", nbins=4)
        for index, (each, point) in enumerate(zip(models, points, strict=True)):
            if point:
                size, (value, *interval) = each["bytes"] / 2**30, point
                axes.plot(size, value, "osD^"[index // 10 % 4], color=f"C{index}")
                axes.plot([size] * len(interval), interval, color=f"C{index}")
        if points[0] and points[0][0] == 0:
            axes.axhline(0, color="grey", linestyle=":")
    legend = figure.legend(
        figure.axes[0].lines[::2], [each["name"] for each in models], loc="outside right upper"
    )
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure


def _panels(models: Sequence[Json]) -> Iterator[tuple[str, list[tuple[float, ...] | None]]]:
    """Each title, with each model's value, and the ends of its interval if it has one."""

    def values(name: str) -> list[tuple[float, ...] | None]:
        return [(each[name],) if name in each else None for each in models]

    yield "Decode, tokens a second", values("decode")
    if _other_tokens(models):
        yield "Bits a byte", values("bits_per_byte")
    elif "perplexity" in models[0]:
        yield "Perplexity", values("perplexity")
    if any(values("kl_divergence")):
        yield "KL from the reference, nats a token", [(0,), *values("kl_divergence")[1:]]
    for name in models[0]["accuracy"]:
        changes = [each["accuracy"].get(name, {}).get("difference") for each in models[1:]]
        points = [each and tuple(100 * each[key] for key in ("value", "low", "high")) for each in changes]
        yield f"{name}, points gained (95%)", [(0,), *points]
