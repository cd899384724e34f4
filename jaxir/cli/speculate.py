"""`jaxir speculate`."""

import inspect
import pkgutil
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxir.checks import check_integer, check_number
from jaxir.cli.options import Loader, files_of, loader, sampling, with_options
from jaxir.convert.model_files import paths_among
from jaxir.engine.speculation.drafters import DraftFunction
from jaxir.engine.speculation.policy import Policy
from jaxir.errors import JaxirError
from jaxir.evaluate.reports import plotter
from jaxir.evaluate.speculation import report, runs, traces
from jaxir.evaluate.speculation.inspection import inspect_drafter
from jaxir.evaluate.speculation.simulation import simulate
from jaxir.files import check_outputs, read_text
from jaxir.schema import Grammar

_SAMPLE = runs.Case("1", "all", "Count from one to ten, and then from one to ten again.")


@with_options(load=loader, settings=sampling)
def speculate(
    load: Loader,
    settings: dict[str, Any],
    prompts: Annotated[
        Path | None, Argument(help="Rows with prompt, messages or turns, or a .txt file of lines.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A folder for the report and its plot.")
    ] = None,
    policy: Annotated[
        list[str] | None, Option(help="A policy to try. May be repeated. [default: --draft-policy]")
    ] = None,
    per_category: Annotated[
        int | None, Option(min=1, help="Use only so many prompts of each category.")
    ] = None,
    function: Annotated[
        str | None, Option(help="Draft with a Python function, named as module:name.")
    ] = None,
    schema: Annotated[Path | None, Option(help="A JSON Schema for every answer.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompts, with no chat template.")] = False,
    show: Annotated[list[int] | None, Option(min=1, help="Print this pass's tree. May be repeated.")] = None,
    record: Annotated[Path | None, Option(help="Save a trace of every pass.")] = None,
    replay: Annotated[Path | None, Option(help="Verify and report a trace, without the models.")] = None,
    simulated: Annotated[
        bool, Option("--simulate", help="Use a synthetic workload, chosen by --seed.")
    ] = False,
    check: Annotated[bool, Option("--check", help="Only check the drafter.")] = False,
) -> None:
    """Compare speculation with plain decoding, prompt by prompt."""
    policies = list(dict.fromkeys(policy or [load.keywords["draft_policy"]]))
    for each in policies:
        Policy.parse(each)
    if sum(map(bool, (prompts or check, replay, simulated))) != 1:
        raise JaxirError("give one of a prompt file, --check, --replay and --simulate")
    if output:
        plotter()
    outputs = [record, *(report.files_in(output) if output else ())]
    check_outputs(outputs, [prompts, schema, replay, *files_of(load)])
    if replay:
        trace = traces.replay(replay)
    elif simulated:
        check_number("temperature", settings["temperature"], 0, 1e6)
        trace = traces.Trace(
            list(simulate(policies, settings["temperature"], settings["seed"] or 0)), {}, "modelled"
        )
    else:
        check_integer("--max-tokens", settings["max_tokens"], 1)
        cases = runs.read_cases(prompts, per_category) if prompts else [_SAMPLE]
        settings["schema"] = schema and Grammar.from_schema(read_text(schema))
        if function:
            load = partial(load, draft=_drafter(load, function, outputs))
        elif not load.keywords["draft"] and (check or not schema):
            raise JaxirError("nothing drafts: give --draft, --function or --schema")
        llm = load()
        if check:
            print(*inspect_drafter(llm, [runs.encode(llm, case, raw) for case in cases[:3]]), sep="\n")
            return
        trace = traces.Trace.of(llm, list(runs.run_pairs(llm, cases, policies, raw, settings)))
    summary = report.summarise(trace.pairs, trace.clock)
    print(*traces.show(trace, show or []), report.markdown(summary), sep="\n", end="")
    if record:
        traces.record(trace, record)
    if output:
        report.write(summary, output)


def _drafter(load: Loader, function: str, outputs: list[Path | None]) -> DraftFunction:
    sys.path.insert(0, "")  # as `python -m` has it, so that a module in this folder is found
    try:
        drafter = pkgutil.resolve_name(function)
    except (ValueError, ImportError, AttributeError) as error:
        raise JaxirError(f"--function {function}: {error}") from None
    if not callable(drafter) or load.keywords["draft"]:
        raise JaxirError(f"--function {function} must name a function, and cannot go with --draft")
    check_outputs(outputs, paths_among(getattr(inspect.getmodule(drafter), "__file__", None)))
    return drafter
