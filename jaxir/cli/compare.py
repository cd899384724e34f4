"""`jaxir compare`."""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxir.checks import check_integer
from jaxir.cli.batch import Asked, asking
from jaxir.cli.evaluate import Limit, Shots, check_limit, keep_datasets_quiet, task_names
from jaxir.cli.measure import AsJson
from jaxir.cli.options import Loader, files_of, loader, sampling, with_options, without
from jaxir.convert.model_files import model_files
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.evaluate.batch.job import open_job
from jaxir.evaluate.compare import questions, report
from jaxir.evaluate.compare.run import Questions, compare_models, find_models
from jaxir.evaluate.compare.text import Text
from jaxir.evaluate.perplexity import DEFAULT_WINDOW, Method
from jaxir.evaluate.reports import plotter
from jaxir.files import check_outputs, read_text


@with_options(asked=asking, defaults=sampling, load=without(loader, "model"))
def compare(
    asked: Asked,
    defaults: dict[str, Any],
    load: Loader,
    models: Annotated[list[str], Argument(help="Files, folders or hub names. The first is the reference.")],
    text: Annotated[Path | None, Option(help="A text file, for perplexity and KL divergence.")] = None,
    window: Annotated[int | None, Option(help="Tokens in a window of the text. [default: 512]")] = None,
    method: Annotated[Method, Option(help="Score all tokens, or each window's second half.")] = "all",
    rows: Annotated[Path | None, Option(help="A job's rows, as for batch. It needs --gold.")] = None,
    tasks: Annotated[list[str] | None, Option(help="The harness's tasks, as for eval.")] = None,
    num_fewshot: Shots = None,
    limit: Limit = None,
    apply_chat_template: Annotated[
        bool, Option("--apply-chat-template", help="Ask tasks in a chat.")
    ] = False,
    output: Annotated[
        Path, Option("--output", "-o", help="A folder for the report, its plot and the answers.")
    ] = Path("comparison"),
    as_json: AsJson = False,
) -> None:
    """Compare models with a reference: size, speed, perplexity, KL divergence and accuracy.

    Each runs once, alone in memory, and all with the same options.
    """
    if rows and asked.keywords["gold"] is None:
        raise JaxirError("--rows needs --gold, the column of the right answers")
    if not rows and (asked.schema or any(map(asked.keywords.get, ("gold", "templates", "data")))):
        raise JaxirError("--gold, --schema, --data and the templates are for a job: give its --rows")
    if not tasks and ((num_fewshot, limit) != (None, None) or apply_chat_template):
        raise JaxirError("--num-fewshot, --limit and --apply-chat-template apply only to --tasks")
    check_limit(limit)
    check_outputs(report.files_in(output), [text, rows, asked.schema, *files_of(load), *model_files(*models)])
    plots, content = _can_plot(), read_text(text) if text else None

    with ExitStack() as stack:
        asks: list[Questions] = []
        if rows:
            job = stack.enter_context(open_job(rows, defaults | asked.defaults, **asked.keywords))
            job.announce()
            asks.append(lambda llm, name: questions.ask_rows(llm, job, output / "answers", name))
        if tasks:
            keep_datasets_quiet()
            from jaxir.evaluate.harness.tasks import find_tasks

            found, answers = find_tasks(task_names(tasks)), output / "answers" / "tasks.answers"
            options = {"num_fewshot": num_fewshot, "limit": limit, "apply_chat_template": apply_chat_template}
            asks.append(
                lambda llm, _: questions.ask_tasks(llm, found, answers, defaults["seed"] or 0, **options)
            )

        entries = find_models(models, load.keywords["ir"])
        ctx = min(load.keywords["ctx"] or each.ctx for each in entries)
        check_integer("the window", window := min(DEFAULT_WINDOW, ctx) if window is None else window, 4, ctx)
        scored = (
            None if content is None else Text(content, window, method, output if models[1:] else None, stack)
        )
        try:
            output.mkdir(parents=True, exist_ok=True)
            figures = list(
                compare_models(entries, lambda each: load.func(each, **load.keywords), scored, asks)
            )
        except OSError as error:
            raise JaxirError(f"cannot write in {output}: {error.strerror or error}") from None

    print(report.as_json(figures) if as_json else report.markdown(figures).rstrip())
    report.write(figures, output, plots)
    if failed := [each["name"] for each in figures if _has_failures(each)]:
        raise JaxirError(f"not all could be measured for {', '.join(failed)}; {output}/report.md says what")


def _can_plot() -> bool:
    try:
        return bool(plotter())
    except JaxirError as error:
        warnings.warn(f"there will be no plot: {error}", JaxirWarning, stacklevel=1)
        return False


def _has_failures(figures: dict[str, Any]) -> bool:
    return "error" in figures or any(each["failed"] for each in figures["accuracy"].values())
