"""Notations like those of published tool formats, each with a writer of its own."""

import json

from jaxir.schema import Notation, Quote

END = "\n</parameter>\n"
_MARK = Quote('<|"|>', '<|"|>')
_QUOTES = Quote('"', '"', escaped=True), Quote("'", "'", escaped=True, multiline=True)
_WORDS = {"true": ("true", "True"), "false": ("false", "False"), "null": ("null", "None")}

BRACES = Notation(strings=(_MARK,), keys=(Quote("", ""), _MARK))
INDENTED = Notation(space=r"(\n {0,8})?")
PYTHON = Notation(
    open_object="(",
    close_object=")",
    keys=(Quote("", ""),),
    colon="=",
    inner=Notation(_QUOTES, _QUOTES, **_WORDS),
)
ELEMENTS = Notation(
    open_object="",
    close_object="</function>",
    keys=(Quote("<parameter=", ">\n"),),
    colon="",
    comma="",
    inner=Notation(strings=(Quote("", END),), after=END, inner=Notation(), **_WORDS),
)
TYPED = ELEMENTS._replace(
    inner=Notation(strings=(Quote("text:", "</p>"),), before="tree:", after="</p>", inner=Notation())
)


def braces(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{braces(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(braces, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def python(arguments):
    return f"({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def elements(arguments):
    def written(value):
        return json.dumps(value) if isinstance(value, dict | list) else value

    return (
        "".join(f"<parameter={key}>\n{written(value)}{END}" for key, value in arguments.items())
        + "</function>"
    )


def typed(arguments):
    def written(value):
        return f"text:{value}" if isinstance(value, str) else f"tree:{json.dumps(value)}"

    return (
        "".join(f"<parameter={key}>\n{written(value)}</p>" for key, value in arguments.items())
        + "</function>"
    )


WRITERS = {
    "braces": (BRACES, braces),
    "indented": (INDENTED, lambda value: json.dumps(value, indent=2)),
    "python": (PYTHON, python),
    "typed": (TYPED, typed),
}
"""Those in which a text has one reading."""
