"""Seeds that follow from other things, the same in every release."""

import hashlib
import json
from typing import Any


def derived_seed(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8])


def seeds_from(seed: Any, count: int) -> list[Any]:
    """For several draws of one request. The first is its own."""
    return [seed, *(derived_seed(seed, index) for index in range(1, count))]
