"""Checks on what a voice is asked to say. They need no model, so a command can run them first."""

import unicodedata

from jaxir.checks import check_number, check_seed
from jaxir.errors import JaxirError

MAX_CHARACTERS = 100_000


def check_request(text: str, speed: float, noise: float, seed: int | None) -> None:
    if not isinstance(text, str):
        raise JaxirError(f"the text must be a string, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise JaxirError(f"the text has {len(text):,} characters; give at most {MAX_CHARACTERS:,} at a time")
    if not any(unicodedata.category(each)[0] in "LNS" for each in text):
        raise JaxirError("the text has nothing to say: it holds no letter, digit or symbol")
    check_number("speed", speed, 0.25, 4)
    check_number("noise", noise, 0, 2)
    check_seed(seed)
