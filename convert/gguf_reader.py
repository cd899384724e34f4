"""Reads GGUF headers.

`gguf.GGUFReader` takes seconds over a vocabulary and believes every count that it meets. This reader
holds each count against the bytes that remain before it allocates anything.
"""

import math
import mmap
import re
import struct
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, quant_shape_to_byte_shape
from jaxtyping import UInt8

from jaxir.convert.checkpoint import Checkpoint, Metadata, Tensor, without_empty
from jaxir.errors import JaxirError

MAX_KEYS = 65_536
MAX_TENSORS = 262_144
MAX_ITEMS = 4_194_304  # strings and inner arrays, over the whole header
MAX_NESTING = 8
MAX_DIMENSIONS = 4

NUMBER_TYPES: dict[int, np.dtype] = {
    kind: np.dtype(kind.name.lower()) for kind in GGUFValueType if kind.name not in ("STRING", "ARRAY")
}
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_LENGTH = struct.Struct("<Q")


def read_gguf(path: Path) -> Checkpoint:
    """Open a GGUF file, or all parts of a split one given any of them. No tensor data is read."""
    given = _read_part(path)
    count = given.metadata.get("split.count", 1)
    if not isinstance(count, int | np.integer) or count <= 1:
        return Checkpoint(path, given.metadata, without_empty(given.tensors))
    name = _SPLIT_NAME.fullmatch(path.name)
    if not name or int(name[2]) != count:
        raise JaxirError(
            f"{path} is one of {count} parts, but the others cannot be found by its name, "
            f"which should end like -00001-of-{count:05}.gguf"
        )
    paths = [path.with_name(f"{name[1]}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]
    if missing := [part.name for part in paths if not part.exists()]:
        raise JaxirError(f"{path} is one of {count} parts, and {missing[0]} is missing")
    parts = [given if part == path else _read_part(part) for part in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    for index, part in enumerate(parts):
        if not np.array_equal(part.metadata.get("split.no", index), index):
            raise JaxirError(f"{part.path} is not part {index + 1} of {count}, though its name says so")
    declared = parts[0].metadata.get("split.tensors.count", len(tensors))
    if not np.array_equal(declared, len(tensors)) or len(tensors) != sum(len(part.tensors) for part in parts):
        raise JaxirError(
            f"the parts of {path} are not of one model: they declare {declared} tensors, "
            f"but hold {len(tensors)} different ones"
        )
    metadata = {key: value for key, value in parts[0].metadata.items() if not key.startswith("split.")}
    return Checkpoint(paths[0], metadata, without_empty(tensors))


def _read_part(path: Path) -> Checkpoint:
    try:
        if description := describe_non_model(path):
            raise JaxirError(description)
        with path.open("rb") as file:
            _check_signature(file.read(16))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header = _Header(data)
                tensor_count = header.count("tensors", item_bytes=24, limit=MAX_TENSORS)
                metadata = header.metadata()
                return Checkpoint(path, metadata, header.tensors(path, tensor_count, _alignment(metadata)))
    except OSError as error:
        raise JaxirError(f"cannot read {path}: {error.strerror}") from None
    except JaxirError as error:
        raise JaxirError(f"{path}: {error}") from None


def describe_non_model(path: Path) -> str | None:
    """What a failed download has left in place of a model file, if that is what this is."""
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        return "the file is empty"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; fetch it with `git lfs pull`"
    if re.match(rb"\W*(\?xml[^>]*>\W*)?(doctype html|html)", start, re.IGNORECASE):
        return "this is an HTML page, not a model; the download probably failed"
    return None


def _check_signature(start: bytes) -> None:
    if start[8:10] == b'{"' and not start.startswith(b"GGUF"):
        raise JaxirError("this is a safetensors file; give the folder that holds it and config.json")
    if not start.startswith((b"GGUF", b"FUGG")):
        raise JaxirError(f"not a GGUF file: it starts with {start[:4]!r}")
    if len(start) < 8:
        raise JaxirError("the file is truncated inside its header")
    if start.startswith(b"FUGG") or int.from_bytes(start[4:8], "big") in (1, 2, 3):
        raise JaxirError("this is a byte-swapped (big-endian) GGUF file; only little-endian ones are read")
    if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        raise JaxirError(f"GGUF version {version} is not supported; versions 2 and 3 are")


def _alignment(metadata: Metadata) -> int:
    value = metadata.get("general.alignment", 32)
    if not isinstance(value, int | np.integer) or value < 1 or int(value).bit_count() != 1:
        raise JaxirError(f"general.alignment must be a power of two, not {value}")
    return int(value)


def _map(path: Path, offset: int, shape: tuple[int, ...]) -> UInt8[np.ndarray, "*rows row_bytes"]:
    """One mapping per tensor, so that its pages leave this process when the array is dropped."""
    try:
        return np.asarray(np.memmap(path, np.uint8, "r", offset, shape))
    except (OSError, ValueError) as error:
        raise JaxirError(f"{path} changed while it was being read: {error}") from None


class _Header:
    """A cursor over the bytes that follow the magic and the version."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.at = 8
        self.items_left = MAX_ITEMS

    def take(self, size: int) -> bytes:
        if size > len(self.data) - self.at:
            raise JaxirError(
                f"the file is truncated or corrupt: its header needs {size:,} bytes at offset {self.at:,}, "
                f"but it has {len(self.data):,} in all"
            )
        self.at += size
        return self.data[self.at - size : self.at]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, item_bytes: int, limit: float = math.inf) -> int:
        count = self.integer(8)
        if count * item_bytes > len(self.data) - self.at:
            raise JaxirError(
                f"the file is truncated or corrupt: its header declares {count:,} {what}, "
                f"more than its {len(self.data):,} bytes can hold"
            )
        if count > limit:
            raise JaxirError(f"the header declares {count:,} {what}, which is past the limit of {limit:,}")
        return count

    def string(self) -> str:
        return self.take(*_LENGTH.unpack(self.take(8))).decode("utf-8", "surrogateescape")

    def strings(self, count: int) -> list[str]:
        """As `string`, in a loop tight enough for a vocabulary."""
        data, at, last, strings = self.data, self.at, len(self.data), list[str]()
        while len(strings) < count and at + 8 <= last:
            if (end := at + 8 + _LENGTH.unpack_from(data, at)[0]) > last:
                break
            strings.append(data[at + 8 : end].decode("utf-8", "surrogateescape"))
            at = end
        self.at = at
        return strings + [self.string() for _ in range(count - len(strings))]  # which says what is wrong

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in NUMBER_TYPES:
            return self.numbers(kind, 1)[0]
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            raise JaxirError(f"unknown metadata type {kind} at offset {self.at:,}")
        if depth == MAX_NESTING:
            raise JaxirError(f"metadata arrays are nested past the limit of {MAX_NESTING}")
        kind = self.integer(4)
        if kind in NUMBER_TYPES:
            return self.numbers(kind, self.count("array items", NUMBER_TYPES[kind].itemsize))
        count = self.count("array items", item_bytes=8, limit=self.items_left)
        self.items_left -= count
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        return [self.value(kind, depth + 1) for _ in range(count)]

    def numbers(self, kind: int, count: int) -> np.ndarray:
        dtype = NUMBER_TYPES[kind]
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def metadata(self) -> Metadata:
        metadata = {}
        for _ in range(self.count("metadata keys", item_bytes=13, limit=MAX_KEYS)):
            key = self.string()
            if key in metadata:
                raise JaxirError(f"the metadata key {key!r} appears twice")
            metadata[key] = self.value(self.integer(4))
        return metadata

    def tensor_info(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name = self.string()
        if (rank := self.integer(4)) > MAX_DIMENSIONS:
            raise JaxirError(f"tensor {name!r} has {rank} dimensions; the limit is {MAX_DIMENSIONS}")
        shape = tuple(reversed([self.integer(8) for _ in range(rank)])) or (1,)
        if (code := self.integer(4)) not in GGML_QUANT_SIZES:
            raise JaxirError(f"tensor {name!r} has the unknown storage type {code}")
        storage = GGMLQuantizationType(code)
        if shape[-1] % GGML_QUANT_SIZES[storage][0]:
            raise JaxirError(f"tensor {name!r} has the shape {shape}, which {storage.name} cannot store")
        return name, shape, storage, self.integer(8)

    def tensors(self, path: Path, count: int, alignment: int) -> dict[str, Tensor]:
        infos = [self.tensor_info() for _ in range(count)]
        start = -(-self.at // alignment) * alignment
        tensors = {}
        for name, shape, storage, offset in infos:
            if name in tensors:
                raise JaxirError(f"tensor {name!r} appears twice")
            if offset % alignment:
                raise JaxirError(f"tensor {name!r} is at offset {offset}, not a multiple of {alignment}")
            read = partial(_map, path, start + offset, quant_shape_to_byte_shape(shape, storage))
            tensors[name] = Tensor(shape, storage, read)
            if (end := start + offset + tensors[name].nbytes) > len(self.data):
                raise JaxirError(
                    f"the file is truncated: tensor {name!r} ends at byte {end:,}, "
                    f"but the file has {len(self.data):,}"
                )
        return tensors
