"""`jaxir perplexity` and `jaxir eval`."""

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxir.cli.hosts import Cluster, cluster
from jaxir.cli.measure import AsJson
from jaxir.cli.options import Loader, loader, with_options
from jaxir.convert.sources import locate
from jaxir.errors import JaxirError
from jaxir.evaluate.perplexity import Method, Perplexity, compare
from jaxir.evaluate.perplexity import perplexity as measure_perplexity
from jaxir.files import check_outputs, read_text, replacing

Shots = Annotated[int | None, Option(min=0, help="Examples before each question.")]
Limit = Annotated[float | None, Option(help="Documents of each task: a count, or a share below 1.")]


@with_options(load=loader)
def perplexity(
    load: Loader,
    file: Annotated[Path, Argument(help="A text file.")],
    window: Annotated[int | None, Option(help="Tokens in a window. [default: 512]")] = None,
    method: Annotated[Method, Option(help="Score all tokens, or each window's second half.")] = "all",
    against: Annotated[
        str | None, Option(help="A reference model, such as the unquantised one, to compare with.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure how well a model predicts a text, and how far it strays from a reference."""
    text = read_text(file)
    if against is None:
        result = measure_perplexity(load(), text, window, method)
        print(json.dumps(_as_json(result)) if as_json else f"perplexity {_as_text(result)}")
        return
    load_reference = _for_reference(load, against)
    found = compare(load(), load_reference(), text, window, method)
    if as_json:
        measures = {name: value for name, value in found._asdict().items() if name != "model"}
        print(json.dumps(_as_json(found.model) | measures | {"reference": _as_json(found.reference)}))
        return
    print(f"perplexity {_as_text(found.model)}")
    print(f"reference  {_as_text(found.reference)}")
    print(
        f"KL divergence {found.kl_divergence:.6f} +/- {found.kl_error:.6f}, 99th percentile {found.kl_99:.6f}"
    )
    print(f"top-1 agreement {found.top1_agreement:.2%}")


def _for_reference(load: Loader, source: str) -> Loader:
    """The same options, but for those whose cost one would want to see."""
    assert isinstance(load, partial)
    shared = {
        name: value
        for name, value in load.keywords.items()
        if name not in ("ir", "kv_format", "draft", "adapter")
    }
    return partial(load.func, locate(source), **shared)


def _as_json(result: Perplexity) -> dict[str, float]:
    return {"perplexity": result.value, "error": result.error, "tokens": result.tokens}


def _as_text(result: Perplexity) -> str:
    return f"{result.value:.4f} +/- {result.error:.4f} over {result.tokens} tokens"


@with_options(load=loader, processes_joined=cluster)
def evaluate(
    load: Loader,
    processes_joined: Cluster,
    tasks: Annotated[list[str], Option(help="Names, YAML files or folders of them, with commas between.")],
    include_path: Annotated[
        list[Path] | None, Option(help="A folder in which to look for names too.")
    ] = None,
    num_fewshot: Shots = None,
    limit: Limit = None,
    apply_chat_template: Annotated[bool, Option("--apply-chat-template", help="Ask in a chat.")] = False,
    fewshot_as_multiturn: Annotated[bool, Option(help="In a chat, give each example its own turns.")] = True,
    system_instruction: Annotated[str | None, Option(help="A system message.")] = None,
    model_args: Annotated[
        str | None, Option(help="As for the hf back end, such as think_end_token=</think>.")
    ] = None,
    gen_kwargs: Annotated[str | None, Option(help="For generation, such as max_gen_toks=64.")] = None,
    seed: Annotated[int, Option(help="For tasks that sample.")] = 0,
    confirm_run_unsafe_code: Annotated[
        bool, Option("--confirm-run-unsafe-code", help="Allow tasks that run the code that the model writes.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A JSON file for the results. With it, a run resumes.")
    ] = None,
    log_samples: Annotated[
        bool, Option("--log-samples", help="Put each document's answers in the JSON.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run tasks of lm-evaluation-harness."""
    keep_datasets_quiet()
    from jaxir.evaluate.harness import JaxirLM
    from jaxir.evaluate.harness.tasks import find_tasks, read_model_args, run_tasks, table

    check_limit(limit)
    if output:
        _check_replaceable(output)
    arguments = read_model_args(model_args)
    answers = output and output.with_name(f"{output.name}.answers")
    with processes_joined(load) as (hosts, load):
        found = find_tasks(task_names(tasks), include_path or ())
        results = run_tasks(
            JaxirLM(load(), seed=seed, answers=answers, hosts=hosts, **arguments),
            found,
            num_fewshot=num_fewshot,
            limit=limit,
            apply_chat_template=apply_chat_template,
            fewshot_as_multiturn=fewshot_as_multiturn,
            system_instruction=system_instruction,
            gen_kwargs=gen_kwargs,
            confirm_run_unsafe_code=confirm_run_unsafe_code,
            log_samples=log_samples,
        )
    if not hosts.leads:
        return
    print(json.dumps(results, indent=2) if as_json else table(results))
    if output and answers:
        with replacing(output) as temporary:
            temporary.write_text(json.dumps(results, indent=2))
        answers.unlink(missing_ok=True)


def keep_datasets_quiet() -> None:
    """Before the harness is imported, or `datasets` reports even local files to its hub."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")


def check_limit(limit: float | None) -> None:
    if limit is not None and not 0 < limit < 2**31:
        raise JaxirError(f"--limit must be a count, or a share between 0 and 1, not {limit:g}")


def task_names(tasks: list[str]) -> list[str]:
    return [name.strip() for each in tasks for name in each.split(",") if name.strip()]


def _check_replaceable(output: Path) -> None:
    """A task can read any file, so the only way to spare its inputs is to replace nothing but results."""
    check_outputs([output], [])
    if (file := output.resolve()).exists() and not (file.is_file() and _is_empty_or_results(file)):
        raise JaxirError(f"{output} exists, and does not hold earlier results; give the output another name")


def _is_empty_or_results(file: Path) -> bool:
    with suppress(JaxirError, ValueError, RecursionError, AttributeError):
        return not (text := read_text(file)) or json.loads(text).keys() >= {"results", "configs"}
    return False
