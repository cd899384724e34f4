"""`jaxir finetune`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from jaxir.api.llm import LLM
from jaxir.api.load import load
from jaxir.cli import options
from jaxir.cli.measure import AsJson
from jaxir.convert.model_files import model_files
from jaxir.convert.sources import open_stored
from jaxir.convert.tasks import GENERATE
from jaxir.errors import JaxirError

_RANK = 8


def finetune(
    data: Annotated[Path, Argument(help="Rows with text or messages: JSON Lines, a JSON array or CSV.")],
    output: Annotated[Path, Option("--output", "-o", help="NAME.gguf for llama.cpp, or else a PEFT folder.")],
    model: options.Model = GENERATE.default,
    rank: Annotated[int | None, Option(help=f"Of the adapter's factors. [default: {_RANK}]")] = None,
    alpha: Annotated[float | None, Option(help="Scales by alpha / rank. [default: the rank]")] = None,
    target: Annotated[
        list[str] | None,
        Option(
            help="A matrix, such as attn_q or 'ffn_*'. May be repeated. [default: the blocks' projections]"
        ),
    ] = None,
    adapter: Annotated[str | None, Option(help="An adapter to begin with, in place of a new one.")] = None,
    learning_rate: Annotated[float, Option(help="Adam's, at its peak.")] = 5e-4,
    epochs: Annotated[int, Option(help="Passes over the rows.")] = 3,
    steps: Annotated[int | None, Option(help="This many steps, in place of whole passes.")] = None,
    batch_size: Annotated[int, Option(help="Rows in a step.")] = 8,
    held_out: Annotated[Path | None, Option(help="Rows to measure the loss on, in place of a share.")] = None,
    held_out_share: Annotated[
        float | None, Option(help="Of the rows, not trained on. [default: 0.1, and at most 256 rows]")
    ] = None,
    max_length: Annotated[int | None, Option(help="The most tokens in a row. [default: 4096]")] = None,
    overflow: Annotated[Literal["error", "skip"], Option(help="skip leaves out longer rows.")] = "error",
    seed: Annotated[int, Option(help="For the first factors, the held-out rows and the order.")] = 0,
    checkpoint_seconds: Annotated[float, Option(min=0, help="Between two checkpoints.")] = 30,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, and replace the output.")] = False,
    as_json: AsJson = False,
    ir: options.Document = None,
    precision: options.Precision = "fast",
    mesh: options.Mesh = None,
    backend: options.Backend = None,
) -> None:
    """Train a LoRA adapter. If it is stopped, the same command resumes."""
    from jaxir.train import run

    if adapter and (rank or alpha or target):
        raise JaxirError("--adapter has its own rank, alpha and targets")
    if held_out and held_out_share is not None:
        raise JaxirError("give --held-out or --held-out-share, not both")
    settings = run.Settings(
        rank=_RANK if rank is None else rank,
        alpha=alpha,
        targets=target or None,
        learning_rate=learning_rate,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        held_out_share=held_out_share,
        max_length=max_length,
        overflow=overflow,
        seed=seed,
    )

    def load_base() -> LLM:
        """Training needs no cache, hence the tiny context. A folder's own adapter is part of the base."""
        stored, _ = open_stored(model, ir)
        return load(stored, ir=ir, ctx=2, precision=precision, mesh=mesh, backend=backend)

    figures = run.finetune(
        load_base,
        data,
        output,
        settings,
        held_out=held_out,
        start=adapter,
        inputs=model_files(model, ir, adapter),
        checkpoint_seconds=checkpoint_seconds,
        overwrite=overwrite,
        say=lambda line: print(line, file=sys.stderr),
    )
    print(json.dumps({"output": str(output), **figures}) if as_json else output)
