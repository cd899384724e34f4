"""Reads the JSON files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from jaxir.errors import JaxirError
from jaxir.files import read_text


def read_json(path: Path) -> dict[str, Any]:
    """The object that a file holds."""
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise JaxirError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise JaxirError(f"{path} must hold a JSON object")
    return value
