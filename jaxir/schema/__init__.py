"""JSON Schemas and other formats, compiled to the tables that `jaxir.ops.grammar` runs."""

from jaxir.schema.binding import Vocabulary
from jaxir.schema.check import find_breach
from jaxir.schema.grammar import Grammar
from jaxir.schema.notation import Notation, Quote
from jaxir.schema.syntax import Syntax, choice, commit, json_value, optional, regex, repeat, sequence, until

__all__ = [
    "Grammar",
    "Notation",
    "Quote",
    "Syntax",
    "Vocabulary",
    "choice",
    "commit",
    "find_breach",
    "json_value",
    "optional",
    "regex",
    "repeat",
    "sequence",
    "until",
]
