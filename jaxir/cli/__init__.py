"""The `jaxir` command. Results go to standard output, everything else to standard error."""

import gc
import os
import sys
import warnings
from typing import Annotated, Any

import typer

import jaxir
from jaxir import host
from jaxir.cli import (
    batch,
    compare,
    detect,
    embed,
    evaluate,
    files,
    finetune,
    measure,
    models,
    serve,
    speak,
    speculate,
    talk,
    transcribe,
)
from jaxir.engine.stored.programs import keep_programs

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    talk.run,
    talk.chat,
    talk.describe,
    detect.detect,
    transcribe.transcribe,
    speak.speak,
    embed.embed,
    serve.serve,
    files.convert,
    files.inspect,
    models.models,
    finetune.finetune,
    batch.batch,
    compare.compare,
    evaluate.perplexity,
    measure.bench,
    speculate.speculate,
    measure.conformance,
):
    app.command()(command)
app.command("eval")(evaluate.evaluate)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxir {jaxir.__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run GGUF language models as one function that XLA compiles."""


def main() -> None:
    warnings.showwarning = _show_warning
    keep_programs(host.cache_folder() / "xla")
    _collect_less_often()
    try:
        app(prog_name="jaxir")
    except jaxir.JaxirError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _collect_less_often() -> None:
    """Modules and vocabularies are many objects that never become garbage, and searching them takes long."""
    gc.freeze()
    gc.set_threshold(20_000)
