"""Opens the Orbax checkpoints that `to_orbax` writes. docs/scale.md describes their layout.

The manifest says where each tensor lies, so a checkpoint does not depend on how a planner stacks them.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Storage

from jaxir.convert.blocks import Fields
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.fields import PlanarTensor, Share
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.json_files import read_json
from jaxir.errors import JaxirError
from jaxir.extras import from_extra
from jaxir.ops.formats import FORMATS
from jaxir.trace.widths import as_matrices

FORMAT, VERSION = "jaxir checkpoint", 1
MANIFEST, DOCUMENT, METADATA, WEIGHTS = "jaxir.json", "document.json", "metadata.gguf", "weights"


@dataclass(frozen=True)
class OrbaxCheckpoint(Checkpoint):
    @property
    def document(self) -> Path:
        return self.path / DOCUMENT


def is_orbax(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def read_orbax(path: Path) -> OrbaxCheckpoint:
    """No tensor data is read."""
    manifest = read_json(path / MANIFEST)
    if manifest.get("format") != FORMAT:
        raise JaxirError(f"{path / MANIFEST} does not describe a jaxir checkpoint")
    if (version := manifest.get("version")) != VERSION:
        raise JaxirError(f"{path} has the format version {version}, which needs a later jaxir")
    store = _Store(path)
    with store.reading():
        tensors = {name: store.tensor(entry) for name, entry in manifest["tensors"].items()}
    return OrbaxCheckpoint(path, read_gguf(path / METADATA).metadata, tensors)


class _Store:
    """Reads through TensorStore, as Orbax does, because that can fetch part of an array."""

    def __init__(self, path: Path) -> None:
        self.path = path
        tensorstore, base = (
            from_extra("tensorstore", "orbax"),
            {"driver": "file", "path": f"{path.resolve() / WEIGHTS}/"},
        )

        def open_array(name: str) -> Any:
            spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
            return tensorstore.open(spec, read=True).result()

        self._open = cache(open_array)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = str(error).partition(" [")[0]  # TensorStore goes on with its source locations
            raise JaxirError(f"{self.path} is damaged or incomplete: {cause}") from None

    def tensor(self, entry: Mapping[str, Any]) -> Tensor:
        shape = tuple(map(int, entry["shape"]))
        if "type" in entry:
            return self._matrix(entry, shape)
        array = self._member(entry["leaf"], entry["member"], (math.prod(shape),), np.dtype(np.float32))

        def read() -> np.ndarray:
            with self.reading():
                return np.asarray(array).reshape(shape).view(np.uint8)

        return Tensor(shape, Storage.F32, read)

    def _matrix(self, entry: Mapping[str, Any], shape: tuple[int, ...]) -> PlanarTensor:
        format, (choices, rows, columns) = FORMATS[entry["type"]], as_matrices(shape)
        blocks = -(-columns // format.block)
        arrays = {
            name: self._member(
                f"{entry['leaf']}.{name}", entry["member"], (choices, rows, blocks * spec.size), spec.dtype
            )
            for name, spec in format.fields.items()
        }

        def fields(share: Share) -> Fields:
            with self.reading():
                return {name: share.of(array) for name, array in arrays.items()}

        return PlanarTensor.from_fields(shape, format, fields)

    def _member(self, leaf: str, member: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        array = self._open(leaf)[int(member)]
        if (array.shape, array.dtype.numpy_dtype) != (shape, dtype):
            raise ValueError(f"{leaf} does not have the shape and type that {MANIFEST} gives")
        return array
