"""Checks a finished value for what the masks cannot enforce. It fetches nothing, and its work is bounded."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from jaxir.schema.backtracking import matches
from jaxir.schema.limits import AllowanceError, UnenforceableError, compiling
from jaxir.schema.syntax import schema_text

BASE_STEPS, STEPS_A_CHARACTER, MOST_STEPS = 300_000, 100, 3_000_000


def find_breach(schema: Mapping[str, Any] | bool | str, text: str) -> str | None:
    """Why a JSON text is not known to satisfy a schema, or None if it does."""
    from jaxir.schema.validation import first_error  # jsonschema is slow to import

    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        return f"it cannot be read as JSON: {error}"
    return _bounded(text, lambda: first_error(json.loads(schema_text(schema)), value))


def find_mismatch(pattern: str, flags: int, text: str) -> str | None:
    """The same for a text that must match a regular expression as a whole."""
    return _bounded(text, lambda: None if matches(pattern, text, flags) else "it does not match the pattern")


def _bounded(text: str, check: Callable[[], str | None]) -> str | None:
    steps = min(BASE_STEPS + STEPS_A_CHARACTER * len(text), MOST_STEPS)
    try:
        with compiling(steps):
            return check()
    except AllowanceError:
        return f"it takes more than {steps:,} steps to check"
    except RecursionError:
        return "it is nested too deeply to check"
    except UnenforceableError as error:
        return f"it cannot be checked: {error}"


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(members)) < len(members):
        raise ValueError("an object has the same key twice")
    return found
