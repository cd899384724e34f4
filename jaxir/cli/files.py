"""`jaxir convert` and `jaxir inspect`."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from typer import Argument, Option

from jaxir import ir
from jaxir.cli.measure import AsJson
from jaxir.convert import to_gguf, to_orbax
from jaxir.convert.checkpoint import Checkpoint
from jaxir.convert.documents import read_document
from jaxir.convert.own_names import is_of_unknown_family, read_as_stored
from jaxir.convert.packing import packed_bytes
from jaxir.convert.quantise.windows import TOKENS
from jaxir.convert.sources import open_checkpoint, open_model
from jaxir.engine.batch import CPU_CAPACITY
from jaxir.engine.cache.layout import peak_pages
from jaxir.engine.memory import DEFAULT_RECURRENT_CTX
from jaxir.errors import JaxirError
from jaxir.host import describe_bytes
from jaxir.ops.cache import PAGE
from jaxir.trace.plan import Plan
from jaxir.trace.sites import sites
from jaxir.trace.state import bytes_of, page_bytes, recurrent_bytes

Json = dict[str, Any]
_SHOWN_ITEMS, _SHOWN_CHARACTERS = 8, 72


def convert(
    source: Annotated[str, Argument(help="A Hugging Face folder, a hub name or a GGUF file.")],
    output: Annotated[Path, Option("--output", "-o", help="The GGUF file or Orbax folder to write.")],
    to: Annotated[
        Literal["gguf", "orbax"], Option(case_sensitive=False, help="The format to write.")
    ] = "gguf",
    type: Annotated[
        str | None,
        Option(
            help="How to store the matrices: a type, such as f16 or q4_0, or a mix, such as q4_k_m or iq3_m. "
            "[default: q8_0; for orbax, as they are]"
        ),
    ] = None,
    size: Annotated[str | None, Option(help="Choose each matrix's type to fit this, such as 2.5GB.")] = None,
    calibrate: Annotated[
        Path | None, Option(help="Fit the rounding to this text, or to these JSONL rows of messages.")
    ] = None,
    calibration_tokens: Annotated[int, Option(help="The most tokens to calibrate on.")] = TOKENS,
    imatrix: Annotated[Path | None, Option(help="An importance matrix that llama.cpp made.")] = None,
    embed_ir: Annotated[bool, Option("--embed-ir", help="Store the document in the file.")] = False,
    ir: Annotated[Path | None, Option(help="A document to store in place of the model's own.")] = None,
    adapter: Annotated[str | None, Option(help="A LoRA adapter to merge into the weights.")] = None,
) -> None:
    """Write a standard GGUF file, or an Orbax checkpoint."""
    if to == "orbax":
        if size or calibrate or imatrix:
            raise JaxirError(
                "--size, --calibrate and --imatrix write GGUF; convert that file to Orbax afterwards"
            )
        files = list(to_orbax(source, output, type=type, ir=ir, adapter=adapter).rglob("*"))
    else:
        files = [
            to_gguf(
                source,
                output,
                type=type,
                size=size,
                calibrate=calibrate,
                calibration_tokens=calibration_tokens,
                imatrix=imatrix,
                embed_ir=embed_ir,
                ir=ir,
                adapter=adapter,
            )
        ]
    print(f"{output} ({describe_bytes(sum(each.stat().st_size for each in files if each.is_file()))})")


def inspect(
    source: Annotated[str, Argument(help="A model, or a document's .json file.")],
    only_ir: Annotated[bool, Option("--ir", help="Print only the document, as JSON.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a model's metadata, tensors, document, values and memory, or check a document alone."""
    if source.lower().endswith(".json"):
        report = _describe_document(read_document(Path(source)))
    elif (folder := Path(source).expanduser()).is_dir() and is_of_unknown_family(folder):
        report = _describe_model(read_as_stored(folder))
    else:
        report = _describe_model(open_checkpoint(source))
    if only_ir:
        if "document" not in report:
            raise JaxirError(report["cannot_run"])
        print(json.dumps(report["document"], indent=2))
    elif as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)


def _describe_document(document: ir.Document) -> Json:
    try:
        return {"document": document.json, "digest": ir.digest(document.text)}
    except JaxirError:  # valid all the same
        return {"document": document.json, "digest": None}


def _describe_model(checkpoint: Checkpoint) -> Json:
    report: Json = {
        "metadata": {key: _plain(value) for key, value in checkpoint.metadata.items()},
        "tensors": [
            {"name": name, "type": tensor.storage.name, "shape": tensor.shape, "bytes": tensor.nbytes}
            for name, tensor in checkpoint.tensors.items()
        ],
    }
    try:
        opened, plan = open_model(checkpoint)
        weights = packed_bytes(opened.tensors, plan)
    except ir.RuleError:
        raise
    except JaxirError as error:
        return report | {"cannot_run": str(error)}
    page, ctx = page_bytes(plan, "f16"), plan.ctx if plan.pools else min(plan.ctx, DEFAULT_RECURRENT_CTX)
    memory = {
        "weights": weights,
        "cache": bytes_of(peak_pages(plan, ctx, CPU_CAPACITY.rows), page),
        "cache_per_token": sum(page[group.pool] for group in plan.page_groups) // PAGE,
        "recurrent_per_sequence": recurrent_bytes(plan),
        "ctx": ctx,
    }
    return report | _describe_document(plan.document) | {"values": _describe_values(plan), "memory": memory}


def _describe_values(plan: Plan) -> list[Json]:
    """What can be captured and edited."""
    return [
        {
            "name": name,
            "op": plan.sections[site.section][site.step].node.op,
            "width" if site.value else "heads": site.kind.width,
        }
        for name, site in sites(plan).items()
    ]


def _value_rows(values: list[Json]) -> Iterator[tuple[str, ...]]:
    """A row for each value of the blocks, with the runs of layers that have it."""
    layers: dict[tuple[str, ...], list[int]] = {}
    for value in values:
        size = f"width {value['width']}" if "width" in value else f"{value['heads']} heads"
        block = re.fullmatch(r"block\.(\d+)\.(.*)", value["name"], re.DOTALL)
        row = f"block.N.{block[2]}" if block else value["name"], value["op"], size
        layers.setdefault(row, []).extend([int(block[1])] if block else [])
    for cells, numbers in layers.items():
        runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])]
        spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
        yield *cells, spans and f"N = {spans}"


def _plain(value: Any) -> Any:
    """A metadata value as JSON. A long array gives its length and its first items."""
    if isinstance(value, list | np.ndarray):
        items = [_plain(item) for item in value[:_SHOWN_ITEMS]]
        return items if len(value) <= _SHOWN_ITEMS else {"length": len(value), "first": items}
    if isinstance(value, np.floating):
        return float(str(value)) if np.isfinite(value) else str(value)
    return value.item() if isinstance(value, np.generic) else value


def _print(report: Json) -> None:
    if "metadata" in report:
        _table("Metadata", [(key, json.dumps(value)) for key, value in report["metadata"].items()])
        tensors = report["tensors"]
        parameters = sum(math.prod(each["shape"]) for each in tensors)
        _table(
            f"Tensors ({len(tensors)}, with {parameters:,} parameters)",
            [
                (t["name"], t["type"], " x ".join(map(str, t["shape"])), describe_bytes(t["bytes"]))
                for t in tensors
            ],
        )
    if document := report.get("document"):
        rows = [("model", json.dumps(document["model"])), ("digest", report["digest"] or "none")]
        for section in ("embed", "block", "head"):
            rows += [(section, _describe_node(node)) for node in document[section]["nodes"]]
        _table(f"Document ({json.dumps(document['family_hint'])}, valid)", rows)
    if values := report.get("values"):
        _table("Values, to capture or edit", _value_rows(values))
    if memory := report.get("memory"):
        rows = [
            (key.replace("_", " "), describe_bytes(size))
            for key, size in memory.items()
            if key != "ctx" and size
        ]
        rows += [
            ("in all", describe_bytes(memory["weights"] + memory["cache"])),
            ("context", f"{memory['ctx']:,} tokens"),
        ]
        _table("Memory, with the default cache", rows)
    if "cannot_run" in report:
        print(f"jaxir cannot run it: {report['cannot_run']}")


def _describe_node(node: Json) -> str:
    outputs = [node["out"]] if isinstance(node["out"], str) else node["out"]
    return f"{', '.join(outputs)} = {node['op']}({', '.join(node['in'])})"


def _table(title: str, rows: Iterable[tuple[str, ...]]) -> None:
    """A file's own text is escaped, so that it cannot drive the terminal."""
    cells = [[_shorten(cell if cell.isprintable() else ascii(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), "", sep="\n")


def _shorten(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
