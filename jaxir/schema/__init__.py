"""JSON Schemas and other formats, compiled to the tables that `jaxir.ops.grammar` runs."""

from jaxir.schema.binding import Vocabulary
from jaxir.schema.grammar import Grammar
from jaxir.schema.syntax import Syntax, choice, json_value, optional, regex, repeat, sequence, until

__all__ = [
    "Grammar",
    "Syntax",
    "Vocabulary",
    "choice",
    "json_value",
    "optional",
    "regex",
    "repeat",
    "sequence",
    "until",
]
