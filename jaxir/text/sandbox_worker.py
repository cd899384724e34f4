"""The process behind `jaxir.text.sandbox`: one JSON request a line in, one reply a line out.

It renders with the settings, filters and functions that transformers gives a chat template.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from types import FrameType
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_ERROR_CHARACTERS = 500
MAX_INTEGER_BITS = 2**14
ITEMS_A_STEP = 256  # of a string or a list that an operator or a method makes


class RefusalError(Exception):
    """The template itself found fault with the messages."""


class OutOfStepsError(BaseException):
    """Not an `Exception`, which Jinja catches in places."""


class Sandbox(ImmutableSandboxedEnvironment):
    """Counts work, so that a busy or slow machine renders what a fast one does."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])  # which also keeps them from running at compilation
    steps_left = 0

    def trace(self, frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        """A step is a line of the compiled template, or a call of any Python function."""
        self.steps_left -= 1
        if self.steps_left < 0:
            raise OutOfStepsError
        return self.trace if event != "call" or frame.f_code.co_filename == "<template>" else None

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self._counted(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int) and operator in ("*", "**"):
            bits = left.bit_length() + right.bit_length() if operator == "*" else left.bit_length() * right
            if bits > MAX_INTEGER_BITS:
                raise OverflowError("the integer is too large")
        return self._counted(super().call_binop(context, operator, left, right))

    def _counted(self, result: Any) -> Any:
        if isinstance(result, str | list | tuple):
            self.steps_left -= len(result) // ITEMS_A_STEP
        return result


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
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: str) -> NoReturn:
    raise RefusalError(message)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


SANDBOX = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlocks, loopcontrols])
SANDBOX.filters["tojson"] = to_json
SANDBOX.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
compile_template = lru_cache(maxsize=8)(SANDBOX.from_string)


def answer(source: str, variables: dict[str, Any], limits: dict[str, Any]) -> dict[str, str]:
    signal.setitimer(signal.ITIMER_PROF, limits["stuck"])  # its signal ends the process
    with suppress(ValueError, OSError):  # refused on macOS, and under a hard limit that is lower still
        resource.setrlimit(resource.RLIMIT_AS, (limits["memory"], resource.getrlimit(resource.RLIMIT_AS)[1]))
    try:
        template, chunks, size = compile_template(source), [], 0
        SANDBOX.steps_left = limits["steps"]
        sys.settrace(SANDBOX.trace)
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
        problem = f"refuses these messages: {error}"
    except Exception as error:  # a template is a program, and can raise anything
        problem = f"failed: {type(error).__name__}: {error}"
    finally:
        sys.settrace(None)
    return {"error": problem[:MAX_ERROR_CHARACTERS]}


def main() -> None:
    # A parent's choice to ignore or block a signal is inherited.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        print(json.dumps(answer(**json.loads(line))), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
