"""`jaxir batch`."""

import sys
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxir.cli.hosts import Cluster, cluster
from jaxir.cli.options import Loader, files_of, loader_with_names, sampling, with_options
from jaxir.errors import JaxirError
from jaxir.evaluate.batch.admission import Overflow
from jaxir.evaluate.batch.job import run_job
from jaxir.evaluate.batch.storage import begun_with_ctx
from jaxir.files import read_text
from jaxir.schema import Grammar


@with_options(load=loader_with_names, defaults=sampling, processes_joined=cluster)
def batch(
    load: Loader,
    defaults: dict[str, Any],
    processes_joined: Cluster,
    rows: Annotated[Path, Argument(help="JSON Lines, a JSON array, an OpenAI batch file or CSV.")],
    output: Annotated[Path, Option("--output", "-o", help="The JSON Lines file to write, or to resume.")],
    schema: Annotated[Path | None, Option(help="A JSON Schema for the rows that have none.")] = None,
    data: Annotated[
        list[str] | None, Option(help="A column that is only copied, whatever its name. May be repeated.")
    ] = None,
    overflow: Annotated[Overflow, Option(help="left cuts the start of a row that is too long.")] = "error",
    retry_errors: Annotated[bool, Option("--retry-errors", help="Run the rows that failed again.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, and discard the output.")] = False,
) -> None:
    """Score or generate for each row of a file. If it is stopped, the same command resumes.

    The sampling options are defaults, which a row's own fields override.
    """
    defaults["schema"] = schema and read_text(schema)
    if schema:
        Grammar.from_schema(defaults["schema"])
    with processes_joined as hosts:
        if load.keywords["ctx"] is None and not overwrite:
            ctx = hosts.gather(begun_with_ctx(output, retry_errors) if hosts.leads else None)[0]
            load = partial(load, ctx=ctx)
        tally = run_job(
            load,
            rows,
            output,
            defaults,
            data=data or (),
            inputs=chain([schema], files_of(load)),
            overflow=overflow,
            retry_errors=retry_errors,
            overwrite=overwrite,
            hosts=hosts,
        )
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
