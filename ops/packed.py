"""Matrices that stay in their storage format, in one of two layouts, and stacks of them.

A scan would copy each layer's slice out of a stacked weight, so ops take the whole stack and the index
of a member. Each member is one or more matrices of one shape, such as a layer's experts: its choices.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped, UInt8

from jaxir.ops.formats import Format
from jaxir.ops.mesh import TENSOR

TILE = 32
Index = Int[Array, ""] | int
T = TypeVar("T")


class Split(IntEnum):
    """The dimension of a stack's shape that the tensor axis of a mesh divides."""

    CHOICES, ROWS, COLUMNS = range(3)


def stack_axes(split: Split | None) -> tuple[str | None, ...]:
    """The mesh axes of the leading dimensions of a stack's arrays."""
    return () if split is None else (None, *[None] * split, TENSOR)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Planar:
    """The canonical layout, for plain XLA: an array for each field of the format."""

    fields: dict[str, Shaped[Array, "members choices rows _"]]
    format: Format = field(metadata={"static": True})

    def matrix(self, member: Index, choice: Index) -> Float[Array, "rows columns"]:
        return self.format.dequantize({name: a[member, choice] for name, a in self.fields.items()})

    def rows(self, member: Index, ids: Int[Array, " n"]) -> Float[Array, "n columns"]:
        return self.format.dequantize({name: a[member, 0, ids] for name, a in self.fields.items()})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tiled:
    """The kernels' layout: 32 rows interleaved, so that a product reads memory as one stream and each
    vector lane sums its own row. Each block holds its fields in turn, as [units, 32 rows, unit]."""

    tiles: UInt8[Array, "members choices tiles blocks bytes"]
    format: Format = field(metadata={"static": True})

    def matrix(self, member: Index, choice: Index) -> Float[Array, "rows columns"]:
        tiles = self.tiles[member, choice]
        return self._dequantize(tiles, lambda a: jnp.moveaxis(a, 3, 1).reshape(len(tiles) * TILE, -1))

    def rows(self, member: Index, ids: Int[Array, " n"]) -> Float[Array, "n columns"]:
        def row(tile: Int[Array, ""], lane: Int[Array, ""]) -> Float[Array, " columns"]:
            return self._dequantize(self.tiles[member, 0, tile], lambda a: a[:, :, lane].ravel())

        return jax.lax.map(lambda id_: row(id_ // TILE, id_ % TILE), ids)

    def _dequantize(
        self, blocks: UInt8[Array, "... bytes"], pick_rows: Callable[[Array], UInt8[Array, "*rows _"]]
    ) -> Float[Array, "*rows columns"]:
        fields, start = {}, 0
        for name, spec in self.format.fields.items():
            part = blocks[..., start : (start := start + TILE * spec.nbytes)]
            units = part.reshape(*part.shape[:-1], spec.size // spec.unit, TILE, -1)
            fields[name] = pick_rows(units).view(spec.dtype)
        return self.format.dequantize(fields)


def interleave(
    format: Format,
    fields: dict[str, Shaped[np.ndarray, "rows _"]],
    out: UInt8[np.ndarray, "tiles blocks bytes"],
) -> None:
    """Write rows of the canonical layout into tiles."""
    tiles, blocks, _ = out.shape
    start = 0
    for name, spec in format.fields.items():
        unit = np.dtype(f"u{spec.unit * spec.dtype.itemsize}")
        source = fields[name].view(unit)
        if missing := tiles * TILE - len(source):
            source = np.pad(source, ((0, missing), (0, 0)))
        target = out[..., start : (start := start + TILE * spec.nbytes)].view(unit)
        units = source.reshape(tiles, TILE, blocks, -1).transpose(0, 2, 3, 1)
        target.reshape(units.shape)[...] = units


def deinterleave(
    format: Format, tiles: UInt8[np.ndarray, "choices tiles blocks bytes"]
) -> dict[str, Shaped[np.ndarray, "choices rows _"]]:
    """The canonical layout of the tiles' rows, padding included."""
    fields, start = {}, 0
    for name, spec in format.fields.items():
        part = tiles[..., start : (start := start + TILE * spec.nbytes)]
        units = part.view(f"u{spec.unit * spec.dtype.itemsize}").reshape(*tiles.shape[:3], -1, TILE)
        rows = np.ascontiguousarray(units.transpose(0, 1, 4, 2, 3))
        fields[name] = rows.reshape(len(tiles), tiles.shape[1] * TILE, -1).view(spec.dtype)
    return fields


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """The matrices that one node reads, layer by layer. Their formats may differ: each has a part."""

    parts: tuple[Planar | Tiled, ...]
    places: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    """For each member: its part, and its index there."""
    shape: tuple[int, int, int] = field(metadata={"static": True})
    """Choices, rows and columns, without the padding to whole tiles and blocks."""
    split: Split | None = field(default=None, metadata={"static": True})
    scales: Float[Array, "members choices"] | None = None
    """What each matrix of the parts is multiplied by, if anything. Every device of a mesh has them all."""

    def matrix(self, member: Index, choice: Index = 0) -> Float[Array, "rows columns"]:
        _, rows, columns = self.shape
        stored = self._on_part(member, lambda part, index: part.matrix(index, choice)[:rows, :columns])
        return self.scaled(stored, member, choice)

    def bf16_matrix(self, member: Index, choice: Index = 0) -> Float[Array, "rows columns"]:
        """Where it is stored so, an accelerator multiplies it as it lies, with no conversion."""

        def read(part: Planar | Tiled, index: Index) -> Float[Array, "rows columns"]:
            if isinstance(part, Planar) and part.format.name == "BF16":
                matrix = part.fields["values"][index, choice].view(jnp.bfloat16)
            else:
                matrix = part.matrix(index, choice).astype(jnp.bfloat16)
            return matrix[: self.shape[1], : self.shape[2]]

        if self.scales is not None:
            return self.matrix(member, choice).astype(jnp.bfloat16)
        return self._on_part(member, read)

    def times(
        self, vector: Float[Array, " columns"], member: Index, choice: Index, dtype: DTypeLike
    ) -> Float[Array, " rows"]:
        """With operands of `dtype`, summed in f32. Before a dot, a GPU would write the decoded matrix to
        memory; a multiply and a sum fuse with the decoding. On a CPU they are the slower."""
        (_, rows, columns), bits = self.shape, jnp.finfo(dtype)
        rounded = partial(jax.lax.reduce_precision, exponent_bits=bits.nexp, mantissa_bits=bits.nmant)

        def product(part: Planar | Tiled, index: Index) -> Float[Array, " rows"]:
            return (rounded(part.matrix(index, choice)[:rows, :columns]) * rounded(vector[None])).sum(1)

        return self.scaled(self._on_part(member, product), member, choice)

    def rows(self, member: Index, ids: Int[Array, " n"]) -> Float[Array, "n columns"]:
        """Look up rows, as an embedding does. An id out of range reads the nearest row."""
        _, rows, columns = self.shape
        ids = jnp.clip(ids, 0, rows - 1)
        stored = self._on_part(member, lambda part, index: part.rows(index, ids)[:, :columns])
        return self.scaled(stored, member, 0)

    def scaled(
        self, values: Float[Array, "*shape"], member: Index, choice: Index | Int[Array, " n"]
    ) -> Float[Array, "*shape"]:
        """The values times the scale of one choice, or each row of them times that of its own."""
        if self.scales is None:
            return values
        scales = self.scales[member, choice]
        return values * (scales[:, None] if scales.ndim else scales)

    def _on_part(self, member: Index, read: Callable[[Planar | Tiled, Index], T]) -> T:
        if len(self.parts) == 1:
            return read(self.parts[0], member)
        part, index = jnp.asarray(self.places, jnp.int32)[member]
        return jax.lax.switch(part, [partial(read, each) for each in self.parts], index)
