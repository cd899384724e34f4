"""Reads llama.cpp's importance matrices, in GGUF or in its older format."""

import io
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxir.convert.gguf_reader import read_gguf
from jaxir.errors import JaxirError

Importances = Mapping[str, Float[np.ndarray, "experts columns"]]
"""For each tensor, the squares of what each column multiplied. Only their ratios within an expert count."""

_SUMS = ".in_sum2"
_MOST_BYTES = 2**32


def read_imatrix(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> Importances:
    """For those of the tensors that it knows."""
    path = path.expanduser()
    try:
        with path.open("rb") as file:
            sums = _from_gguf(path) if file.peek().startswith(b"GGUF") else _from_legacy(file)
    except OSError as error:
        raise JaxirError(f"cannot read {path}: {error.strerror}") from None
    if not sums:
        raise JaxirError(f"{path} is not an importance matrix, or is cut short; text is given as --calibrate")
    if sums.keys().isdisjoint(shapes):
        raise JaxirError(f"{path} is another model's importance matrix: it has none of this one's tensors")
    found = {}
    for name in sums.keys() & shapes.keys():
        shape, values = (int(np.prod(shapes[name][:-2])), shapes[name][-1]), sums[name]
        if values.size != shape[0] * shape[1]:
            raise JaxirError(
                f"{path} is another model's importance matrix: it has {values.size:,} values for {name}, "
                f"which needs {shape[0] * shape[1]:,}"
            )
        if not (np.isfinite(values) & (values >= 0)).all():
            raise JaxirError(f"{path} is damaged: {name} has values that are negative, NaN or infinite")
        found[name] = values.reshape(shape)
    return found


def _from_gguf(path: Path) -> dict[str, np.ndarray]:
    tensors = read_gguf(path).tensors
    return {name.removesuffix(_SUMS): each.values() for name, each in tensors.items() if name.endswith(_SUMS)}


def _from_legacy(file: io.BufferedReader) -> dict[str, np.ndarray]:
    """A count, and for each tensor its name, its calls and its sums. Anything else gives nothing."""
    left, sums = min(file.seek(0, io.SEEK_END), _MOST_BYTES), {}
    file.seek(0)

    def number() -> int:
        return struct.unpack("<I", file.read(4))[0]

    def take(size: int) -> bytes:
        if size > left - file.tell():
            raise ValueError
        return file.read(size)

    try:
        for _ in range(number()):
            name, _ = take(number()).decode(), number()
            sums[name] = np.frombuffer(take(4 * number()), "<f4")
    except (ValueError, struct.error):
        return {}
    return sums
