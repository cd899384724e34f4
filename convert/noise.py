"""Random matrices that are made on the device, for timing a model that has no file.

Each stored number is a hash of its place, so a matrix has the same values in any layout and on any mesh.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array, Float, Shaped, UInt8, UInt32

from jaxir.convert.checkpoint import Tensor
from jaxir.ops import codebooks
from jaxir.ops.formats import FORMATS, CodebookFormat, Format
from jaxir.ops.packed import TILE, Planar, Tiled

Shape = tuple[int, int, int]
Fields = dict[str, Shaped[Array, "choices rows _"]]


@dataclass(frozen=True)
class Noise(Tensor):
    """A matrix whose values have a mean of 0 and a variance of about 1 / columns."""

    seed: int


def random_part(
    format: Format, members: Sequence[Noise], shape: Shape, tiled: bool, sharding: Sharding | None
) -> Planar | Tiled:
    """`format` is the members' own, or BF16 to widen them."""
    stored = tuple(dict.fromkeys(each.storage.name for each in members))
    seeds = np.array([each.seed for each in members], np.uint32)
    kinds = np.array([stored.index(each.storage.name) for each in members], np.int32)
    make = jax.jit(_part, static_argnums=(2, 3, 4, 5), out_shardings=sharding)
    return make(seeds, kinds, stored, format, shape, tiled)


def _part(
    seeds: Array, kinds: Array, stored: tuple[str, ...], format: Format, shape: Shape, tiled: bool
) -> Planar | Tiled:
    choices, rows, columns = shape
    padded = choices, -(-rows // TILE) * TILE if tiled else rows, columns

    def member(own: Format, seed: UInt32[Array, ""]) -> Planar | Tiled:
        fields = _fields(own, padded, seed)
        if own != format:
            fields = _floats(format, own.dequantize(fields))
        return Tiled(_tiles(format, fields), format) if tiled else Planar(fields, format)

    makers = [functools.partial(member, FORMATS[name]) for name in stored]
    return jax.lax.map(lambda each: jax.lax.switch(each[0], makers, each[1]), (kinds, seeds))


def _fields(format: Format, shape: Shape, seed: UInt32[Array, ""]) -> Fields:
    choices, rows, columns = shape

    def random(name: str) -> UInt8[Array, "choices rows _"]:
        size = -(-columns // format.block) * format.fields[name].size
        return _scrambled_bytes((choices, rows, size), seed ^ np.uint32(zlib.crc32(name.encode())))

    if not format.low_bits:
        return _floats(format, (random("values").astype(jnp.float32) / 127.5 - 1) * (3 / columns) ** 0.5)

    fields = {name: random(name) for name in format.fields}
    if format.name.startswith("TQ"):  # which has no code 3
        fields["low"] ^= fields["low"] & fields["low"] << 1 & 0xAA
    levels = _levels(format)
    scale = columns**-0.5 / levels.std()
    if format.has_float_factors:  # half an E4M3 of 8n is 2 ** (n - 8), and below 8 they are steps of 2 ** -10
        middle = max(round(8 * math.log2(scale) + 64 if scale > 2**-7 else scale * 2**10), 1)
        return fields | {"scale_factors": (fields["scale_factors"] & 1).view(jnp.int8) + middle}
    if "scale_factors" in fields:  # within the ranges that ggml's blocks can hold
        factors = np.arange(16) if format.factor_bits == 4 else np.arange(64) - 32 * (not format.has_base)
        weights = (2 * factors + 1) / format.divisor if isinstance(format, CodebookFormat) else factors
        scale /= np.sqrt(np.square(weights).mean())
        bits = fields["scale_factors"]
        own = bits.view(jnp.int8) if format.factor_bits == 4 else (bits & 63).view(jnp.int8) + int(factors[0])
        fields |= {name: own for name in fields if name.endswith("_factors")}
    if format.has_exponent:
        return fields | {"exponent": (fields["exponent"] & 1) + (128 + math.floor(math.log2(scale)))}

    bits = fields["scale"]
    scales = (0.5 + bits.astype(jnp.float32) / 256) * float(scale)
    if format.has_base:
        fields["base"] = (scales * -float(levels.mean())).astype(jnp.float16)
    else:  # the levels' own mean is not 0
        scales = jnp.where(bits & 1, scales, -scales)
    return fields | {"scale": scales.astype(jnp.float16)}


def _levels(format: Format) -> Shaped[np.ndarray, " _"]:
    """Those of random codes, each as often as it comes."""
    if isinstance(format, CodebookFormat):
        entries = codebooks.entries(format.name).ravel()
        return np.concatenate([entries, -entries])
    if format.name.startswith("TQ"):
        return np.array([-1, 0, 1, 0])
    return np.array(format.levels or np.arange(2 ** (format.low_bits + format.high_bits)) - format.zero)


def _floats(format: Format, values: Float[Array, "choices rows columns"]) -> Fields:
    dtype = format.fields["values"].dtype
    return {"values": values.astype(jnp.bfloat16 if format.name == "BF16" else dtype).view(dtype)}


def _tiles(format: Format, fields: Fields) -> UInt8[Array, "choices tiles blocks bytes"]:
    """What `interleave` does on the host."""

    def interleaved(name: str) -> UInt8[Array, "choices tiles blocks _"]:
        spec, (choices, rows, _) = format.fields[name], fields[name].shape
        units = fields[name].reshape(choices, rows // TILE, TILE, -1, spec.size // spec.unit, spec.unit)
        return jnp.moveaxis(units, 2, 4).reshape(choices, rows // TILE, -1, TILE * spec.size).view(jnp.uint8)

    return jnp.concatenate([interleaved(name) for name in format.fields], -1)


def _scrambled_bytes(shape: Shape, seed: UInt32[Array, ""]) -> UInt8[Array, "choices rows size"]:
    """A hash of each byte's place. `jax.random.bits` takes 16 bytes of working memory for each."""
    bits = seed
    for axis in range(len(shape)):
        bits = (bits + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)) * jnp.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
    return ((bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35) >> 24).astype(jnp.uint8)
