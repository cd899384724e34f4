"""Reads the JSON files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from jaxir.errors import JaxirError


def read_json(path: Path) -> dict[str, Any]:
    """The object that a file holds. A byte order mark is allowed."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise JaxirError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise JaxirError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise JaxirError(f"{path} must hold a JSON object")
    return value
