"""Turns calibration text, or conversations, into windows of ids."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from jaxir.checks import check_integer, shown
from jaxir.errors import JaxirError
from jaxir.files import read_text
from jaxir.text.lexicon import Lexicon

Calibration = str | os.PathLike[str] | Iterable[Any]
"""A file, or rows: each a text, a list of messages, or an object with `text` or `messages`."""

TOKENS = 32_768
_SPAN = 512
_MOST_BYTES = 2**28


class Windows(NamedTuple):
    tokens: Int32[Array, "*windows span"]
    lengths: Int32[Array, "*windows"]


def read_windows(calibration: Calibration, lexicon: Lexicon, ctx: int, most: int) -> Windows:
    """The rows are joined and cut up. Of more than `most` tokens, windows are taken at even steps."""
    check_integer("calibration_tokens", most, 1)
    tokenizer, ids = lexicon.tokenizer, list[int]()
    name = str(calibration) if isinstance(calibration, str | os.PathLike) else "the calibration"
    for number, row in _rows(calibration):
        try:
            ids += _encode(row, lexicon)
        except JaxirError as error:
            raise JaxirError(f"{name}, row {number}: {error}") from None
    if not ids:
        raise JaxirError(f"{name} is empty: it has no text to calibrate on")
    bos = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    span = min(_SPAN, ctx, max(most, 2))
    starts = range(0, len(ids), span - len(bos))
    chosen = np.linspace(0, len(starts), min(len(starts), max(most // span, 1)), endpoint=False).astype(int)
    windows = [
        (bos * (ids[at : at + 1] != bos) + ids[at : at + span])[:span] for at in np.take(starts, chosen)
    ]
    tokens = np.array([window + [0] * (span - len(window)) for window in windows], np.int32)
    return Windows(jnp.asarray(tokens), jnp.array(list(map(len, windows)), jnp.int32))


def _rows(calibration: Calibration) -> Iterator[tuple[int, Any]]:
    if not isinstance(calibration, str | os.PathLike):
        if not isinstance(calibration, Iterable):
            raise JaxirError(f"calibrate must be a file or rows, not {shown(calibration)}")
        yield from enumerate(calibration, 1)
        return
    path = Path(calibration).expanduser()
    if os.path.isfile(path) and path.stat().st_size > _MOST_BYTES:  # noqa: PTH113  # Path's may raise
        raise JaxirError(f"{path} has more than {_MOST_BYTES:,} bytes; calibration needs only a sample of it")
    text = read_text(path)
    if "\0" in text:
        raise JaxirError(f"{path} is not text; an importance matrix is given as --imatrix")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        yield 1, text
        return
    is_array = path.suffix.lower() == ".json" and text.lstrip().startswith("[")
    for number, line in enumerate([text] if is_array else text.split("\n"), 1):
        try:
            parsed = json.loads(line) if line.strip() else ""
        except (ValueError, RecursionError) as error:
            raise JaxirError(f"{path}, row {number}: it is not JSON: {error}") from None
        yield from enumerate(parsed, 1) if is_array else [(number, parsed)]


def _encode(row: Any, lexicon: Lexicon) -> list[int]:
    fields = row if isinstance(row, Mapping) else {"text" if isinstance(row, str) else "messages": row}
    if fields.get("messages") is not None:
        return lexicon.template.encode(
            fields["messages"], add_generation_prompt=False, tools=fields.get("tools")
        )
    if not isinstance(text := fields.get("text"), str):
        raise JaxirError("it needs text or messages")
    return lexicon.tokenizer.encode(text, add_bos=lexicon.tokenizer.adds_bos) if text.strip() else []
