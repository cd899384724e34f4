"""How a refusal is worded."""

import difflib
import json
from collections.abc import Iterable
from typing import Any

from jaxir.errors import JaxirError


class RuleError(JaxirError):
    """A document or file breaks one of the numbered refusal rules (section 10.1)."""

    def __init__(self, rule: str, where: str, message: str) -> None:
        super().__init__(rule, where, message)
        self.rule = rule
        self.where = where
        self.message = message

    def __str__(self) -> str:
        return f"{self.where}: {self.message} (IR rule {self.rule})"


def show(value: Any) -> str:
    """A value as JSON spells it, cut to a length that suits a message."""
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return text if len(text) <= 80 else f"{text[:77]}..."


def suggest(word: Any, known: Iterable[str]) -> str:
    """The end of a message about a word that may be a misspelling."""
    close = difflib.get_close_matches(str(word)[:80], list(known), n=1)
    return f"; did you mean {show(close[0])}?" if close else ""
