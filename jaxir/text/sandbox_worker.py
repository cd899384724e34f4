"""The process behind `jaxir.text.sandbox`: one JSON request a line in, one reply a line out.

It renders with the settings, filters and functions that transformers gives a chat template.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_ERROR_CHARACTERS = 500


class RefusalError(Exception):
    """The template itself found fault with the messages."""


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


@lru_cache(maxsize=8)
def compile_template(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlocks, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    return environment.from_string(source)


def answer(source: str, variables: dict[str, Any], limits: dict[str, Any]) -> dict[str, str]:
    signal.setitimer(signal.ITIMER_PROF, limits["seconds"])  # its signal ends the process
    with suppress(ValueError, OSError):  # refused on macOS, and under a hard limit that is lower still
        resource.setrlimit(resource.RLIMIT_AS, (limits["memory"], resource.getrlimit(resource.RLIMIT_AS)[1]))
    try:
        chunks, size = [], 0
        for chunk in compile_template(source).generate(variables):
            chunks.append(chunk)
            if (size := size + len(chunk)) > limits["characters"]:
                return {"error": f"wrote more than its limit of {limits['characters']:,} characters"}
        return {"text": "".join(chunks)}
    except MemoryError:
        problem = f"needs more than its limit of {limits['memory'] // 2**20} MiB of memory"
    except TemplateSyntaxError as error:
        problem = f"is broken at line {error.lineno}: {error.message}"
    except RefusalError as error:
        problem = f"refuses these messages: {error}"
    except Exception as error:  # a template is a program, and can raise anything
        problem = f"failed: {type(error).__name__}: {error}"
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
