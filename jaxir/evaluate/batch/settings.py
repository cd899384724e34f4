"""Tells a row's settings from data that only shares a name with one, such as a patient's temperature."""

import shlex

from jaxir.engine.options import NUMBERS
from jaxir.evaluate.batch.rows import Json, Row

_HOTTEST = 5  # at which a model already writes noise
_MOST_DRAWS_IN_A_TABLE = 128  # where N is more often the size of a sample
_INTEGERS = ("n", "reasoning_budget", *(name for name, number in NUMBERS.items() if number.whole))
_SWITCHES = ("ignore_eos", "parallel_tool_calls", "logprobs")
_WORDS = {"yes": True, "no": False}


def read_settings(row: Row) -> Json:
    """As keywords. Data frames write 3 as 3.0, and people fill a table with yes and no."""
    given = {name: row.fields[name] for name in row.settings}
    given |= {n: int(v) for n in _INTEGERS if isinstance(v := given.get(n), float) and v.is_integer()}
    for name in given.keys() & _SWITCHES if row.headings else ():
        given[name] = _WORDS.get(str(given[name]).strip().lower(), given[name])
    return given


def implausible(row: Row) -> str | None:
    """What is wrong with a setting that is far too large to be meant as one."""
    limits = {"temperature": _HOTTEST} | ({"n": _MOST_DRAWS_IN_A_TABLE} if row.headings else {})
    for name in filter(limits.__contains__, row.settings):
        if isinstance(value := row.fields[name], int | float) and value > limits[name]:
            return f"{name} must be at most {limits[name]} in a job, not {value}"
    return None


def with_advice(row: Row, problem: str) -> str:
    """If the problem is with a setting, adds how to make its field data."""
    if (name := problem.partition(" ")[0]) not in row.settings:
        return problem
    return f"{problem} (--data {shlex.quote(row.heading(name))} only copies it to the output)"
