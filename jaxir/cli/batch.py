"""`jaxir batch`, and the options that say what a job asks."""

import sys
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from jaxir.cli.hosts import Cluster, cluster
from jaxir.cli.options import Loader, files_of, loader_with_names, sampling, with_options
from jaxir.errors import JaxirError
from jaxir.evaluate.accuracy import accuracy
from jaxir.evaluate.batch.admission import Overflow
from jaxir.evaluate.batch.job import run_job
from jaxir.evaluate.batch.output import Tally
from jaxir.evaluate.batch.storage import begun_with_ctx
from jaxir.evaluate.batch.templates import Templates
from jaxir.files import read_text
from jaxir.schema import Grammar


class Asked(NamedTuple):
    schema: Path | None
    defaults: dict[str, Any]
    """Keywords of `generate`."""
    keywords: dict[str, Any]
    """Those of `open_job`."""


def asking(
    user: Annotated[
        str | None, Option(help="The user's message, as a Jinja template such as 'Q: {{ question }}'.")
    ] = None,
    system: Annotated[str | None, Option(help="The system message, as a template.")] = None,
    prompt: Annotated[str | None, Option(help="A prompt with no chat template, as a template.")] = None,
    choices: Annotated[
        str | None, Option(help="The choices to score, as an expression such as options or [A, B, C].")
    ] = None,
    gold: Annotated[str | None, Option(help="The column of the right answers. Gives an accuracy.")] = None,
    schema: Annotated[Path | None, Option(help="A JSON Schema for the rows that have none.")] = None,
    data: Annotated[
        list[str] | None, Option(help="A column that is only copied, whatever its name. May be repeated.")
    ] = None,
    overflow: Annotated[Overflow, Option(help="left cuts the start of a row that is too long.")] = "error",
) -> Asked:
    if (text := schema and read_text(schema)) is not None:
        Grammar.from_schema(text)
    templates = Templates(user, system, prompt, choices)
    keywords = {"templates": templates, "gold": gold, "data": data or (), "overflow": overflow}
    return Asked(schema, {"schema": text}, keywords)


@with_options(asked=asking, load=loader_with_names, defaults=sampling, processes_joined=cluster)
def batch(
    asked: Asked,
    load: Loader,
    defaults: dict[str, Any],
    processes_joined: Cluster,
    rows: Annotated[Path, Argument(help="Parquet, CSV, JSON Lines, a JSON array or an OpenAI batch file.")],
    output: Annotated[
        Path, Option("--output", "-o", help="The file to write, or to resume: .parquet, or else JSON Lines.")
    ],
    retry_errors: Annotated[bool, Option("--retry-errors", help="Run the rows that failed again.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, and discard the output.")] = False,
) -> None:
    """Score or generate for each row of a file. If it is stopped, the same command resumes.

    The sampling options are defaults, which a row's own fields override.
    """
    with processes_joined(load) as (hosts, load):
        if load.keywords["ctx"] is None and not overwrite:
            ctx = hosts.gather(begun_with_ctx(output, retry_errors) if hosts.leads else None)[0]
            load = partial(load, ctx=ctx)
        tally = run_job(
            load,
            rows,
            output,
            defaults | asked.defaults,
            inputs=chain([asked.schema], files_of(load)),
            retry_errors=retry_errors,
            overwrite=overwrite,
            hosts=hosts,
            **asked.keywords,
        )
    if hosts.leads and asked.keywords["gold"] is not None:
        print(_summary(tally), flush=True)
    if tally.failed:
        listed = [*tally.failures, *["..."] * (tally.failed > len(tally.failures))]
        summary = (
            f"{tally.failed:,} of the {tally.rows:,} rows in {output} failed; --retry-errors runs them again"
        )
        raise JaxirError(
            "\n  ".join([summary, *(each if each.isprintable() else ascii(each) for each in listed)])
        )
    if hosts.leads:
        print(f"{output}: {tally.rows:,} row{'s' * (tally.rows != 1)}, none failed", file=sys.stderr)


def _summary(tally: Tally) -> str:
    apart = {"failed": tally.failed, "without a gold": tally.rows - tally.failed - tally.graded}
    uncounted = " and ".join(f"{count:,} {why}" for why, count in apart.items() if count)
    if not tally.graded:
        return f"no accuracy: {uncounted}"
    value, low, high, count = accuracy(tally.correct, tally.graded)
    correct = f"{tally.correct:,.2f}".rstrip("0").rstrip(".")
    summary = f"accuracy {value:.1%} (95% interval {low:.1%} to {high:.1%}): {correct} of {count:,} correct"
    return summary + f"; not counted: {uncounted}" * bool(uncounted)
