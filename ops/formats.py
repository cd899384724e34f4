"""The storage formats of a matrix, each described by a few numbers.

A row is a series of blocks. A block of a quantised format has these fields, and its values are
`scale * scale_factor * (code - zero) + base * base_factor`, where the factors hold for one group:

    scale, base                  one f16 each
    scale_factors, base_factors  one int8 for each group, where a block has several
    low, high                    the codes' low and high bits
    signs                        a bit for each value, in some code book formats

Four things vary. Factors may be unsigned nibbles, the even group's below the odd one's. A code may be an
index into `levels`, which then stand for `code - zero`. A byte `exponent` may give the scale as
`2 ** (exponent - 128)`. Factors may be unsigned E4M3 floats, and the scale then always a half.

`low` and `high` are planes. In a plane of b bits, a run of 32 codes takes 4b bytes, and code i lies in
byte `i % 4b`, from bit `b * (i // 4b)`. A shift and a mask therefore give four neighbours at once.

In a `CodebookFormat`, a code stands for several values.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8, Integer, Shaped, UInt8

from jaxir.ops import codebooks

RUN = 32
Fields = dict[str, Shaped[Array, "*rows _"]]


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
    has_float_factors: bool = False
    has_signs: bool = False

    @property
    def codes(self) -> int:
        """How many a block has."""
        return self.block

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
            "scale": Field(np.dtype("float16"), int(not (self.has_exponent or self.has_float_factors))),
            "base": Field(np.dtype("float16"), int(self.has_base)),
            "scale_factors": factors,
            "base_factors": factors._replace(size=factors.size * self.has_base),
            "low": Field(np.dtype("uint8"), self.codes * self.low_bits // 8, unit=4),
            "high": Field(np.dtype("uint8"), self.codes * self.high_bits // 8, unit=4),
            "signs": Field(np.dtype("uint8"), self.block // 8 * self.has_signs, unit=4),
        }
        return {name: field for name, field in fields.items() if field.size}

    @property
    def block_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values())

    def dequantize(self, fields: Fields) -> Float[Array, "*rows columns"]:
        """Exact: every product fits in f32, so only the last sum rounds, fused or not."""
        if "values" in fields:
            return widen(fields["values"])
        rows = fields["low"].shape[:-1]
        groups = *rows, -1, self.block // self.group, self.group
        if self.has_exponent:  # looked up, because XLA would flush the smallest products to zero
            exponents = fields["exponent"][..., None, None].astype(jnp.int32)
            entries = exponents * len(self.levels) + self._codes(fields).reshape(groups).astype(jnp.int32)
            return jnp.asarray(self._products)[entries].reshape(*rows, -1)
        values = self._per_group(fields, "scale") * self._levels(fields).reshape(groups)
        return (values + self._per_group(fields, "base") if self.has_base else values).reshape(*rows, -1)

    def _codes(self, fields: Fields) -> Integer[Array, "*rows codes"]:
        codes = unpack_plane(fields["low"], self.low_bits)
        if self.low_bits + self.high_bits > 8:
            codes = codes.astype(jnp.uint16)
        if self.high_bits:
            codes |= unpack_plane(fields["high"], self.high_bits).astype(codes.dtype) << self.low_bits
        return codes

    def _levels(self, fields: Fields) -> Float[Array, "*rows columns"]:
        codes = self._codes(fields)
        return jnp.array(self.levels, jnp.float32)[codes] if self.levels else widen(codes) - self.zero

    def _per_group(self, fields: Fields, name: str) -> Float[Array, "*rows blocks groups 1"]:
        if (factors := fields.get(f"{name}_factors")) is None:
            return widen(fields[name])[..., None, None]
        groups = *factors.shape[:-1], -1, self.block // self.group, 1
        if self.has_float_factors:
            return _half_of_e4m3(factors).reshape(groups)
        if self.factor_bits == 4:  # by a broadcast, since XLA would not fuse a `stack`
            factors = factors[..., None] >> np.array([0, 4], np.int8, ndmin=factors.ndim + 1) & 15
        return widen(fields[name])[..., None, None] * self._factors(widen(factors).reshape(groups))

    def _factors(self, stored: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return stored

    @cached_property
    def _products(self) -> Float[np.ndarray, " entries"]:
        """Every level at every exponent."""
        with np.errstate(over="ignore", under="ignore"):
            return np.outer(2.0 ** np.arange(-128, 128), self.levels).astype(np.float32).ravel()


@dataclass(frozen=True)
class CodebookFormat(Format):
    """A code is an index into a code book, whose entry gives the levels of 4 or 8 neighbours.

    Their values are `scale * (2 * scale_factor + 1) / divisor * level`, and a bit of `signs` negates each.
    `levels` and `zero` only serve the kernels. `jaxir.ops.codebooks` has the books and the signs' order.
    """

    has_signs: bool = True
    divisor: int = 8

    @property
    def entry(self) -> int:
        """The values that one code stands for."""
        return codebooks.entries(self.name).shape[1]

    @property
    def codes(self) -> int:
        return self.block // self.entry

    def _levels(self, fields: Fields) -> Float[Array, "*rows columns"]:
        rows = fields["low"].shape[:-1]
        levels = widen(jnp.asarray(codebooks.entries(self.name))[self._codes(fields)]).reshape(*rows, -1)
        if not self.has_signs:
            return levels
        shifts = np.array(codebooks.SIGN_BITS, np.uint8).reshape((1,) * len(rows) + (1, -1, 1))
        negative = (fields["signs"].reshape(*rows, -1, 1, 4) >> shifts & 1).reshape(levels.shape)
        return jnp.where(negative, -levels, levels)

    def _factors(self, stored: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return (2 * stored + 1) * (1 / self.divisor)


def _indexed(name: str, **sizes: Any) -> CodebookFormat:
    return CodebookFormat(name, 256, low_bits=8, factor_bits=4, levels=codebooks.levels(name), **sizes)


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
        Format("NVFP4", block=64, group=16, low_bits=4, levels=_DOUBLED_FP4, has_float_factors=True),
        Format("TQ1_0", block=256, group=256, low_bits=2, zero=1),
        Format("TQ2_0", block=256, group=256, low_bits=2, zero=1),
        _indexed("IQ1_S", group=32, high_bits=4, zero=16, has_signs=False),
        _indexed("IQ1_M", group=16, high_bits=4, zero=16, has_signs=False),
        _indexed("IQ2_XXS", group=32, zero=64),
        _indexed("IQ2_XS", group=16, high_bits=1, zero=64),
        _indexed("IQ2_S", group=16, high_bits=2, zero=64),
        _indexed("IQ3_XXS", group=32, zero=64, divisor=4),
        _indexed("IQ3_S", group=32, high_bits=1, zero=16, divisor=1),
    )
}


def widen(stored: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Stored numbers as f32, reading uint16 as the bits of bf16."""
    if stored.dtype == jnp.uint16:
        return jax.lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
    return stored.astype(jnp.float32)


def _half_of_e4m3(stored: Int8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """As ggml reads it: the top bit is no sign, and the NaN is 0."""
    bits = stored.astype(jnp.int32) & 127
    normal = jax.lax.bitcast_convert_type((bits << 20) + (119 << 23), jnp.float32)
    return jnp.where(stored == 127, 0, jnp.where(bits < 8, widen(bits) * 2**-10, normal))


def unpack_plane(plane: UInt8[Array, "*rows bytes"], bits: int) -> UInt8[Array, "*rows codes"]:
    if bits == 8:
        return plane
    runs = plane.reshape(*plane.shape[:-1], -1, 1, RUN * bits // 8)
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape((1,) * (runs.ndim - 2) + (-1, 1))
    return (runs >> shifts & (2**bits - 1)).reshape(*plane.shape[:-1], -1)
