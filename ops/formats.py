"""The storage formats of a matrix, each described by a few numbers.

A row is a series of blocks. A block of a quantised format has these fields, and its values are
`scale * scale_factor * (code - zero) + base * base_factor`, where the factors hold for one group:

    scale, base                  one f16 each
    scale_factors, base_factors  one int8 for each group, where a block has several
    low, high                    the codes' low and high bits

Three things vary. Factors may be unsigned nibbles, the even group's below the odd one's. A code may be an
index into `levels`, which then stand for `code - zero`. A byte `exponent` may give the scale as
`2 ** (exponent - 128)`.

`low` and `high` are planes. In a plane of b bits, a run of 32 codes takes 4b bytes, and code i lies in
byte `i % 4b`, from bit `b * (i // 4b)`. A shift and a mask therefore give four neighbours at once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8

RUN = 32


class Field(NamedTuple):
    dtype: np.dtype
    size: int
    """Elements in a block."""
    unit: int = 1
    """Elements that stay together when the rows of a tile are interleaved."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Format:
    name: str
    block: int
    group: int = 0
    low_bits: int = 0
    high_bits: int = 0
    zero: int = 0
    has_base: bool = False
    factor_bits: int = 8
    levels: tuple[int, ...] = ()
    has_exponent: bool = False

    @cached_property
    def fields(self) -> dict[str, Field]:
        """In the order that a tile stores them."""
        if not self.low_bits:
            # XLA's CPU back end widens a whole bf16 array before it slices it, so bf16 is kept as bits.
            dtype = {"F32": "float32", "F16": "float16", "BF16": "uint16"}[self.name]
            return {"values": Field(np.dtype(dtype), self.block)}
        groups = self.block // self.group if self.group < self.block else 0
        factors = Field(np.dtype("int8"), groups * self.factor_bits // 8)
        fields = {
            "exponent": Field(np.dtype("uint8"), int(self.has_exponent)),
            "scale": Field(np.dtype("float16"), int(not self.has_exponent)),
            "base": Field(np.dtype("float16"), int(self.has_base)),
            "scale_factors": factors,
            "base_factors": factors._replace(size=factors.size * self.has_base),
            "low": Field(np.dtype("uint8"), self.block * self.low_bits // 8, unit=4),
            "high": Field(np.dtype("uint8"), self.block * self.high_bits // 8, unit=4),
        }
        return {name: field for name, field in fields.items() if field.size}

    @property
    def block_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values())

    def dequantize(self, fields: dict[str, Shaped[Array, "*rows _"]]) -> Float[Array, "*rows columns"]:
        """Exact: every product fits in f32, so only the last sum rounds, fused or not."""
        if "values" in fields:
            return widen(fields["values"])
        codes = unpack_plane(fields["low"], self.low_bits)
        if self.high_bits:
            codes |= unpack_plane(fields["high"], self.high_bits) << self.low_bits
        rows = codes.shape[:-1]
        codes = codes.reshape(*rows, -1, self.block // self.group, self.group)
        if self.has_exponent:  # looked up, because XLA would flush the smallest products to zero
            exponents = fields["exponent"][..., None, None].astype(jnp.int32)
            entries = exponents * len(self.levels) + codes.astype(jnp.int32)
            return jnp.asarray(self._products)[entries].reshape(*rows, -1)

        def per_group(name: str) -> Float[Array, "*rows blocks groups 1"]:
            whole = widen(fields[name])[..., None, None]
            if (factors := fields.get(f"{name}_factors")) is None:
                return whole
            if self.factor_bits == 4:  # by a broadcast, since XLA would not fuse a `stack`
                factors = factors[..., None] >> np.array([0, 4], np.int8, ndmin=factors.ndim + 1) & 15
            return whole * widen(factors).reshape(*whole.shape[:-2], -1, 1)

        levels = jnp.array(self.levels, jnp.float32)[codes] if self.levels else widen(codes) - self.zero
        values = per_group("scale") * levels
        return (values + per_group("base") if self.has_base else values).reshape(*rows, -1)

    @cached_property
    def _products(self) -> Float[np.ndarray, " entries"]:
        """Every level at every exponent."""
        with np.errstate(over="ignore", under="ignore"):
            return np.outer(2.0 ** np.arange(-128, 128), self.levels).astype(np.float32).ravel()


_CURVE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

FORMATS = {
    format.name: format
    for format in (
        Format("F32", block=8),
        Format("F16", block=8),
        Format("BF16", block=8),
        Format("Q8_0", block=32, group=32, low_bits=8, zero=128),
        Format("Q4_0", block=32, group=32, low_bits=4, zero=8),
        Format("Q4_1", block=32, group=32, low_bits=4, has_base=True),
        Format("Q5_0", block=32, group=32, low_bits=4, high_bits=1, zero=16),
        Format("Q5_1", block=32, group=32, low_bits=4, high_bits=1, has_base=True),
        Format("Q2_K", block=256, group=16, low_bits=2, has_base=True, factor_bits=4),
        Format("Q3_K", block=256, group=16, low_bits=2, high_bits=1, zero=4),
        Format("Q4_K", block=256, group=32, low_bits=4, has_base=True),
        Format("Q5_K", block=256, group=32, low_bits=4, high_bits=1, has_base=True),
        Format("Q6_K", block=256, group=16, low_bits=4, high_bits=2, zero=32),
        Format("IQ4_NL", block=32, group=32, low_bits=4, levels=_CURVE),
        Format("IQ4_XS", block=256, group=32, low_bits=4, levels=_CURVE),
        Format("MXFP4", block=32, group=32, low_bits=4, levels=_DOUBLED_FP4, has_exponent=True),
    )
}


def widen(stored: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Stored numbers as f32, reading uint16 as the bits of bf16."""
    if stored.dtype == jnp.uint16:
        return jax.lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    return stored.astype(jnp.float32)


def unpack_plane(plane: UInt8[Array, "*rows bytes"], bits: int) -> UInt8[Array, "*rows codes"]:
    if bits == 8:
        return plane
    runs = plane.reshape(*plane.shape[:-1], -1, 1, RUN * bits // 8)
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape((1,) * (runs.ndim - 2) + (-1, 1))
    return (runs >> shifts & (2**bits - 1)).reshape(*plane.shape[:-1], -1)
