"""Finds the harness's tasks, runs them, and words its results and its failures."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.evaluator import simple_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable, make_table, simple_parse_args_string

from jaxir.errors import JaxirError
from jaxir.evaluate.harness.model import JaxirLM
from jaxir.files import read_text

Json = dict[str, Any]


class Tasks(NamedTuple):
    names: list[str]
    manager: TaskManager


def find_tasks(wanted: Sequence[str], include: Sequence[Path] = ()) -> Tasks:
    """Each is a name or a pattern, a task's YAML file, or a folder of them."""
    files = [name for name in wanted if name.endswith((".yaml", ".yml"))]
    folders = [name for name in wanted if Path(name).is_dir()]
    named = [name for name in wanted if name not in files + folders]
    if missing := next((path for path in include if not path.is_dir()), None):
        raise JaxirError(f"there is no folder {missing}")
    groups = [
        Path(name).parent for name in files if re.search(r"^group\s*:", read_text(Path(name)), re.MULTILINE)
    ]
    with _explained("cannot read the tasks"):
        in_folders = TaskManager(include_path=folders, include_defaults=False).all_subtasks
        paths = [*include, *folders, *groups]
        manager = TaskManager(include_path=paths, include_defaults=False)
        if groups or not set(named) <= set(manager.all_subtasks):  # the harness takes seconds to list its own
            manager = TaskManager(include_path=paths)
    # The harness fails on a group that is given as a path, so it gets the name.
    entries = [each for each in manager.task_index.values() if each.kind.name == "GROUP"]
    by_path = {each.yaml_path.resolve(): each.name for each in entries if each.yaml_path}
    names = [by_path.get(Path(name).resolve(), name) for name in files] + in_folders
    for name in named:
        if not (matches := manager.match_tasks([name])):
            close = difflib.get_close_matches(name, manager.all_tasks, n=3)
            raise JaxirError(
                f"there is no task {name!r}" + (f"; did you mean {' or '.join(close)}?" if close else "")
            )
        names += matches
    if not names:
        raise JaxirError(f"there are no tasks in {', '.join(wanted) or '--tasks'}")
    return Tasks(list(dict.fromkeys(names)), manager)


def read_model_args(text: str | None) -> Json:
    arguments = simple_parse_args_string(text)
    for name in arguments.keys() & {"pretrained", "revision", "dtype", "seed", "answers", "hosts"}:
        raise JaxirError(f"--model-args cannot set {name}; use --model, --precision, --seed or --output")
    return arguments


def run_tasks(model: JaxirLM, tasks: Tasks, **options: Any) -> Json:
    """The harness's results, as plain JSON. The options are those of its `simple_evaluate`."""
    with _explained("the harness failed"):
        results = simple_evaluate(
            model=model, tasks=tasks.names, task_manager=tasks.manager, torch_random_seed=None, **options
        )
    return json.loads(json.dumps(results, default=handle_non_serializable))


def table(results: Json) -> str:
    return "\n".join(make_table(results, part) for part in ("results", "groups") if results.get(part))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """A task's file can make the harness, Jinja or `datasets` raise anything."""
    try:
        yield
    except JaxirError:
        raise
    except Exception as error:
        raise JaxirError(f"{what}: {type(error).__name__}: {error}") from error
