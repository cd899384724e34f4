"""A compiled grammar, which knows no vocabulary."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from jaxir.errors import SchemaError
from jaxir.ops.grammar.layout import END
from jaxir.schema.building import Compiled, compile_syntax
from jaxir.schema.check import find_breach, find_mismatch
from jaxir.schema.matcher import Position, read, step
from jaxir.schema.syntax import Syntax, choice, json_value, regex

COMPILER = ContextVar[Callable[[Syntax | str, bool], Compiled]]("compiler", default=compile_syntax)
"""The server has one that sends costly work to other processes."""


class Grammar:
    """The texts that a generation may produce.

    Members with an underscore are shared with the rest of jaxir, and are not public.
    """

    def __init__(self, syntax: Syntax | str, *, whitespace: bool = True) -> None:
        self._table, self._checked = COMPILER.get()(syntax, whitespace)
        self._syntax, self._whitespace = syntax, whitespace

    @classmethod
    def from_schema(cls, schema: Any, *, whitespace: bool = True) -> "Grammar":
        """Compile a JSON Schema (a mapping, a boolean or JSON text) or a Pydantic class, for JSON output;
        or a compiled regular expression or a list of choices, for raw text.

        `whitespace` allows one space after a colon or a comma. Raises `SchemaError` for a schema that is
        malformed, unsatisfiable or too large.
        """
        if isinstance(schema, re.Pattern):
            syntax = regex(schema)
        elif isinstance(schema, list | tuple):
            if not schema or not all(isinstance(text, str) for text in schema):
                raise SchemaError("a list of choices must hold one or more strings")
            syntax = choice(*schema)
        elif isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            try:
                syntax = json_value(schema.model_json_schema(), closed=True)
            except (TypeError, RuntimeError) as error:
                raise SchemaError(f"{schema.__name__} has no JSON Schema: {error}") from error
        else:
            syntax = json_value(schema)
        return cls(syntax, whitespace=whitespace)

    def accepts(self, text: str | bytes) -> bool:
        """Whether this is a complete and valid output."""
        data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        return self._allows(data) and not (self._checked and self._breach(data.decode(errors="replace")))

    def _allows(self, data: bytes) -> bool:
        """Whether the masks let this be a complete output."""
        position = read(self._table, Position(), data)
        return position is not None and step(self._table, position, END) is not None

    @property
    def _is_json(self) -> bool:
        return not isinstance(self._syntax, str) and self._syntax.kind == "json"

    def _breach(self, text: str) -> str | None:
        """What is wrong with a complete output that the masks allowed, if it is one value or one pattern."""
        match self._syntax:
            case "json", (schema, _, _, None):
                return find_breach(schema, text)
            case "regex", (source, flags):
                return find_mismatch(source, flags, text)
        return None
