"""The process behind `jaxir.text.sandbox`: one JSON request a line in, one reply a line out.

It renders with the settings, filters and functions that transformers gives a chat template. A template over a
table's row has Jinja's own settings for white space, as in lm-evaluation-harness.
"""

import json
import random
import resource
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

from jinja2 import (
    StrictUndefined,
    Template,
    TemplateSyntaxError,
    Undefined,
    UndefinedError,
    nodes,
    pass_context,
)
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MAX_ERROR_CHARACTERS = 500
MAX_INTEGER_BITS = 2**14
ITEMS_A_STEP = 256  # of a string or a list that an operator, a filter or a method makes
_TURNS = "counted turns"  # a filter that no template can spell


class RefusalError(Exception):
    """The template itself found fault with the messages."""


class OutOfStepsError(BaseException):
    """Not an `Exception`, which Jinja catches in places."""


class OwnList(list[Any]):
    """A list that a template made for a namespace. It may change that, as Kimi's does."""


class Sandbox(ImmutableSandboxedEnvironment):
    """Counts work, so that a busy or slow machine renders what a fast one does."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])  # which also keeps them from running at compilation
    steps_left = 0

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlocks, loopcontrols])
        self.globals.update(raise_exception=raise_exception, strftime_now=strftime_now, namespace=namespace)
        filters = self.filters | {"tojson": to_json}
        self.filters = {name: self._counting(each) for name, each in filters.items()} | {_TURNS: self._turns}

    def template(self, source: str) -> Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, _TURNS, [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        return self.from_string(tree)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        changes_its_own = isinstance(obj, OwnList) and attr in ("append", "pop")
        return changes_its_own or super().is_safe_attribute(obj, attr, value)

    def getattr(self, value: Any, attribute: str) -> Any:
        self._spend(1)
        return super().getattr(value, attribute)

    def getitem(self, value: Any, key: Any) -> Any:
        self._spend(1)
        return super().getitem(value, key)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self._counted(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int) and operator in ("*", "**"):
            bits = left.bit_length() + right.bit_length() if operator == "*" else left.bit_length() * right
            if bits > MAX_INTEGER_BITS:
                raise OverflowError("the integer is too large")
        return self._counted(super().call_binop(context, operator, left, right))

    @pass_context  # so that a loop over a constant is not run at compilation
    def _turns(self, _: Context, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._spend(1)
            yield item

    def _counting(self, filter: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(filter)
        def counted(*arguments: Any, **keywords: Any) -> Any:
            if filter is not len:
                self._spend(sum(len(each) for each in arguments if isinstance(each, list | range)) // 8)
            return self._counted(filter(*arguments, **keywords))

        return counted

    def _counted(self, result: Any) -> Any:
        self._spend(1 + len(result) // ITEMS_A_STEP if isinstance(result, str | list) else 1)
        return result

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise OutOfStepsError


class Missing(StrictUndefined):
    """A cell that is null or absent. A template may test it, but not print it."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, Undefined)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other


class RowSandbox(Sandbox):
    """Never lets "None", or the name of a method, slip into a prompt."""

    def __init__(self) -> None:
        super().__init__()
        self.trim_blocks, self.lstrip_blocks, self.keep_trailing_newline = False, False, True
        self.undefined, self.finalize = Missing, self._printable
        self.tests["none"] = lambda value: Missing() == value
        self.filters["fromjson"] = self._counting(from_json)

    def getattr(self, value: Any, attribute: str) -> Any:
        is_key = isinstance(value, dict) and attribute in value  # though it be "items" or "values"
        return self.getitem(value, attribute) if is_key else super().getattr(value, attribute)

    def getitem(self, value: Any, key: Any) -> Any:
        return Missing(name=key) if (found := super().getitem(value, key)) is None else found

    @staticmethod
    def _printable(value: Any) -> Any:
        if value is None or (callable(value) and not isinstance(value, Undefined)):
            raise TypeError(f"it prints {'a null' if value is None else 'a method, and not its result'}")
        return value


class GenerationBlocks(Extension):
    """`{% generation %}` marks the text that training learns from, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this escapes neither HTML nor other alphabets."""
    layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_unusual, **layout)


def from_json(cell: Any) -> Any:
    """A list or an object stays as it is, so that one template serves both CSV and Parquet."""
    return cell if isinstance(cell, list | dict) else json.loads(str(cell))


def _unusual(value: Any) -> Any:
    """An iterator is what `map` gives."""
    if isinstance(value, Missing):
        value._fail_with_undefined_error()
    return list(value) if isinstance(value, Iterator) else json.JSONEncoder().default(value)


def namespace(*mappings: Any, **members: Any) -> Namespace:
    return Namespace(*mappings, **{name: OwnList() if each == [] else each for name, each in members.items()})


def raise_exception(message: str) -> NoReturn:
    raise RefusalError(message)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


FOR_CHATS, FOR_ROWS = Sandbox(), RowSandbox()
compile_template = lru_cache(maxsize=8)(Sandbox.template)


def answer(
    source: str, variables: dict[str, Any], limits: dict[str, Any], row_seed: str | None = None
) -> dict[str, Any]:
    sandbox = FOR_CHATS if row_seed is None else FOR_ROWS
    if row_seed is not None:
        random.seed(row_seed)
        variables = {name: Missing(name=name) if each is None else each for name, each in variables.items()}
    own = False  # whether a failure is the template's own answer, and not a limit
    signal.setitimer(signal.ITIMER_PROF, limits["stuck"])  # its signal ends the process
    with suppress(ValueError, OSError):  # refused on macOS, and under a hard limit that is lower still
        resource.setrlimit(resource.RLIMIT_AS, (limits["memory"], resource.getrlimit(resource.RLIMIT_AS)[1]))
    try:
        sandbox.steps_left = limits["steps"]
        template, chunks, size = compile_template(sandbox, source), [], 0
        sandbox.steps_left = limits["steps"]  # the same whether or not it had been compiled
        for chunk in template.generate(variables):
            chunks.append(chunk)
            if (size := size + len(chunk)) > limits["characters"]:
                return {"error": f"wrote more than its limit of {limits['characters']:,} characters"}
        return {"text": "".join(chunks)}
    except OutOfStepsError:
        problem = f"ran past its limit of {limits['steps']:,} steps"
    except MemoryError:
        problem = f"needs more than its limit of {limits['memory'] // 2**20} MiB of memory"
    except TemplateSyntaxError as error:
        problem = f"is broken at line {error.lineno}: {error.message}"
    except RefusalError as error:
        problem, own = f"refuses these messages: {error}", True
    except Exception as error:  # a template is a program, and can raise anything
        problem, own = f"failed: {type(error).__name__}: {error}", True
        if isinstance(error, UndefinedError) and row_seed is not None:
            problem = f"needs a value that the row lacks: {error}; `| default('')` makes one optional"
    return {"error": problem[:MAX_ERROR_CHARACTERS], "own": own}


def main() -> None:
    # A parent's choice to ignore or block a signal is inherited.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        print(json.dumps(answer(**json.loads(line))), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
