"""Sums pairs of runs up, as JSON, as Markdown and as a plot."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxir.evaluate.reports import markdown_table, plotter
from jaxir.evaluate.speculation.runs import Pair
from jaxir.files import replacing

_RESAMPLES = 2_000

Json = dict[str, Any]


def summarise(pairs: Sequence[Pair], clock: str) -> Json:
    """`clock` says where the times come from: "measured" or "modelled"."""
    policies = []
    for policy in dict.fromkeys(pair.policy for pair in pairs):
        own = [pair for pair in pairs if pair.policy == policy]
        categories = {
            name: _figures([p for p in own if p.category == name])
            for name in dict.fromkeys(p.category for p in own)
        }
        policies.append({"policy": policy, **_figures(own), "categories": categories})
    return {"clock": clock, "policies": policies}


def _figures(pairs: Sequence[Pair]) -> Json:
    rounds = [each for pair in pairs for each in pair.rounds]
    sums = np.array([[p.tokens, p.seconds, p.plain_tokens, p.plain_seconds] for p in pairs])
    resampled = sums[np.random.default_rng(0).integers(len(pairs), size=(_RESAMPLES, len(pairs)))].sum(1)
    total = sums.sum(0)
    prefill, draft_prefill = np.sum([[p.prefill_seconds, p.draft_prefill_seconds] for p in pairs], 0)
    offered, accepted = Counter[int](), Counter[int]()
    for each in rounds:
        path = each.path
        offered.update(depth for depth, node in enumerate(path, 1) if node in each.parents)
        accepted.update(range(1, len(path)))
    compared = [pair.same for pair in pairs if pair.same is not None]
    return {
        "prompts": len(pairs),
        "tokens": int(total[0]),
        "passes": len(rounds),
        "drafted": sum(len(each.tokens) - 1 for each in rounds),
        "accepted": accepted.total(),
        "tokens_per_pass": total[0] / max(len(rounds), 1),
        "acceptance_by_depth": [accepted[depth] / offered[depth] for depth in sorted(offered)],
        "tokens_per_second": total[0] / total[1],
        "plain_tokens_per_second": total[2] / total[3],
        "ratio": float(_ratio(total)),
        "interval": np.quantile(_ratio(resampled), [0.025, 0.975]).tolist() if len(pairs) > 1 else None,
        "ratio_with_prefill": float(_ratio(total + np.array([0, prefill + draft_prefill, 0, prefill]))),
        "same_output": sum(compared) if compared else None,
    }


def _ratio(sums: np.ndarray) -> np.ndarray:
    tokens, seconds, plain_tokens, plain_seconds = sums.T
    return tokens / seconds / (plain_tokens / plain_seconds)


def markdown(summary: Json) -> str:
    policies = summary["policies"]
    ratio = f"Speed, {summary['clock']} (95%)"
    overall = [
        [
            each["policy"],
            f"{each['tokens_per_pass']:.2f}",
            f"{each['accepted']:,} of {each['drafted']:,}",
            " ".join(f"{share:.2f}" for share in each["acceptance_by_depth"][:8]),
            _speed(each),
            f"{each['ratio_with_prefill']:.2f}",
            "-" if each["same_output"] is None else f"{each['same_output']} of {each['prompts']}",
        ]
        for each in policies
    ]
    head = [
        "Policy",
        "Tokens a pass",
        "Accepted",
        "Acceptance by depth",
        ratio,
        "With prefill",
        "Same output",
    ]
    by_category = [
        [name, *(_speed(each["categories"][name]) for each in policies)] for name in policies[0]["categories"]
    ]
    return "\n\n".join(
        [
            "# Speculation",
            "Speeds are multiples of plain decoding's. Intervals are from resampling the prompts. "
            "Acceptance at a depth is the share of the passes that reached it and had a draft there.",
            markdown_table(head, overall),
            markdown_table(["Category", *(each["policy"] for each in policies)], by_category) + "\n",
        ]
    )


def _speed(figures: Json) -> str:
    interval = " ({:.2f} to {:.2f})".format(*figures["interval"]) if figures["interval"] else ""
    return f"{figures['ratio']:.2f}{interval}"


def files_in(folder: Path) -> list[Path]:
    return [folder / name for name in ("policies.png", "report.json", "report.md")]


def write(summary: Json, folder: Path) -> None:
    plot, data, page = files_in(folder)
    figure = plotter()(figsize=(10, 3.6), layout="constrained")
    speed, depth = figure.subplots(1, 2)
    for place, each in enumerate(summary["policies"]):
        speed.barh(place, each["ratio"], color=f"C{place}")
        speed.plot(each["interval"] or [], [place] * len(each["interval"] or []), color="black")
        shares = each["acceptance_by_depth"]
        depth.plot(range(1, len(shares) + 1), shares, marker="o", color=f"C{place}")
    speed.set_yticks(range(len(summary["policies"])), [each["policy"] for each in summary["policies"]])
    speed.invert_yaxis()
    speed.axvline(1, color="grey", linestyle=":")
    speed.set_xlabel(f"Speed beside plain decoding, {summary['clock']}")
    depth.set(xlabel="Depth", ylabel="Acceptance", ylim=(0, 1.02))
    depth.xaxis.get_major_locator().set_params(integer=True)
    with replacing(plot) as path:
        figure.savefig(path, format="png", dpi=130)
    with replacing(data) as path:
        path.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    with replacing(page) as path:
        path.write_text(
            markdown(summary) + "\n![Speed and acceptance by policy](policies.png)\n", encoding="utf-8"
        )
