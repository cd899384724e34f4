"""The values that each quantised format can give a group of weights, and the scales that are worth trying.

Arrays have a group's weights on their first axis, and any number of groups on the others.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxir.ops import codebooks
from jaxir.ops.formats import RUN, CodebookFormat, Format

Weights = Float[Array, "size *groups"]
Codes = Int[Array, "size *groups"]

_LARGEST_HALF = float(np.finfo(np.float16).max)
_FACTORS = {
    **dict.fromkeys(("Q2_K", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (0, 15)),
    **dict.fromkeys(("Q3_K", "IQ4_XS"), (-32, 31)),
    **dict.fromkeys(("Q4_K", "Q5_K"), (0, 63)),
    **dict.fromkeys(("IQ1_S", "IQ1_M"), (0, 7)),
    **dict.fromkeys(("TQ1_0", "TQ2_0"), (1, 1)),
    "Q6_K": (-128, 127),
}
_EVEN_SIGNS = ("IQ2_XXS", "IQ2_XS", "IQ3_XXS")


class Scaling(NamedTuple):
    """A weight is `scale * level + base`."""

    scale: Float[Array, "*groups"]
    base: Float[Array, "*groups"]


def grid_of(format: Format) -> "Grid":
    return Codebook(format) if isinstance(format, CodebookFormat) else Grid(format)


@dataclass(frozen=True)
class Grid:
    """Each weight takes one of a few levels."""

    format: Format
    vector = 1
    """The weights that are rounded together."""

    @property
    def group(self) -> int:
        return min(self.format.group, RUN)

    @property
    def factors(self) -> tuple[int, int] | None:
        """The range of the integers by which groups multiply their block's scaling, if they do."""
        return _FACTORS.get(self.format.name)

    @property
    def levels(self) -> Float[np.ndarray, " codes"]:
        format = self.format
        count = 3 if self.factors == (1, 1) else 2 ** (format.low_bits + format.high_bits)
        first = int(format.low_bits == 8)  # ggml never writes -128, and the AVX2 kernels are slower with it
        return np.array(format.levels or np.arange(first, count) - format.zero, np.float32)

    def guesses(self, x: Weights, many: bool = True) -> Scaling:
        """Along a new first axis. Each stretches the levels over a little more or less than the weights."""
        format, levels, least, most = self.format, self.levels, x.min(0)[None], x.max(0)[None]

        def column(numbers: Float[np.ndarray, " guesses"]) -> Float[np.ndarray, "guesses ..."]:
            return np.array(numbers, np.float32).reshape(-1, *[1] * (x.ndim - 1))

        if format.has_base:
            least = jnp.minimum(least, 0) if self.factors else least
            step, cuts = (most - least) / levels[-1], np.linspace(-0.25, 0.65, 5) if many else np.zeros(1)
            below, above = (column(each) * step for each in np.meshgrid(cuts, cuts))
            return Scaling(step - (below + above) / levels[-1], least + below)
        extreme = jnp.where(most > -least, most, least)
        if not many:
            reach = levels.min(keepdims=True)
        elif format.has_exponent:
            reach = np.array([6, 12, 24])
        elif format.has_float_factors:
            reach = np.geomspace(7, 15, 10)
        else:
            edge = np.diff(np.sort(levels)[:2])[0]
            own = np.linspace(0.85 * levels.min(), levels.min() - 1.2 * edge, 12)
            reach = np.concatenate([own, np.linspace(0.95 * levels.max(), levels.max() + 0.7 * edge, 4)])
        return Scaling(scale := extreme / column(reach), jnp.zeros_like(scale))

    def units(self, wanted: Scaling) -> Scaling:
        """The scaling of each block, from what its groups, on the first axis, would have."""
        assert self.factors
        least, most = self.factors
        if least == most:
            return Scaling(_half(jnp.abs(wanted.scale).max(0)), jnp.zeros_like(wanted.base[0]))
        low, high = wanted.scale.min(0), wanted.scale.max(0)
        scale = jnp.where(high > -low, high, low) / least if least else high / self.multiple(most)
        return Scaling(_half(scale), _half(jnp.minimum(wanted.base.min(0), 0) / most))

    def multiple(self, factor: Array | int) -> Array | float:
        return factor

    def factor(self, wanted: Array, unit: Array) -> Float[Array, "*groups"]:
        assert self.factors
        first, step = self.multiple(0), self.multiple(1) - self.multiple(0)
        return jnp.clip(jnp.round((wanted * inverse(unit) - first) / step), *self.factors)

    def stored(self, wanted: Scaling, units: Scaling) -> Scaling:
        """The nearest scaling that a block with these units can hold."""
        if self.factors:
            scale = units.scale * self.multiple(self.factor(wanted.scale, units.scale))
            return Scaling(scale, units.base * self.factor(wanted.base, units.base))
        if self.format.has_exponent:
            exponent = jnp.clip(jnp.round(jnp.log2(jnp.abs(wanted.scale))), -126, 123).astype(jnp.int32)
            return wanted._replace(scale=((exponent + 127) << 23).view(jnp.float32))
        if self.format.has_float_factors:
            doubled = jnp.minimum(2 * jnp.abs(wanted.scale), 448)
            step = jnp.maximum(((doubled.view(jnp.int32) >> 23) << 23).view(jnp.float32) / 8, 2**-9)
            return wanted._replace(scale=jnp.round(doubled / step) * step / 2)
        return Scaling(*map(_half, wanted))

    def nearest(self, x: Weights, importance: Weights, scaling: Scaling) -> tuple[Codes, Weights]:
        """The codes and levels for one vector."""
        levels, wanted = self.levels, (x - scaling.base[None]) * inverse(scaling.scale)[None]
        if not self.format.levels:
            level = jnp.clip(jnp.round(wanted), levels[0], levels[-1])
            return level.astype(jnp.int32) + self.format.zero, level
        ordered, codes = np.unique(levels, return_index=True)
        above = [wanted > middle for middle in (ordered[1:] + ordered[:-1]) / 2]
        code, level = jnp.full(wanted.shape, int(codes[0])), jnp.full(wanted.shape, ordered[0])
        for is_above, its_code, its_level in zip(above, codes[1:].tolist(), ordered[1:], strict=True):
            code, level = jnp.where(is_above, its_code, code), jnp.where(is_above, its_level, level)
        return code, level


@dataclass(frozen=True)
class Codebook(Grid):
    """Eight weights take one or two entries of a code book. A code is twice the index, plus a sign."""

    format: CodebookFormat
    vector = 8

    @property
    def _halves(self) -> bool:
        """Whether a group takes all its entries from one half of the book, as its scale's sign says."""
        return self.format.name == "IQ1_S"

    def guesses(self, x: Weights, many: bool = True) -> Scaling:
        entries = codebooks.entries(self.format.name).astype(np.float32)
        typical = jnp.sqrt(jnp.square(x).mean(0) / np.square(entries).mean())
        widest = jnp.abs(x).max(0) / np.abs(entries).max()
        stretches = np.geomspace(0.8, 1.25, 4 if self._halves else 6).tolist() if many else [1.0]
        # The books of four weights have levels enough to follow the largest, and lose much by clipping it.
        fine = self.format.entry == 4
        middle = 1.08 * typical**0.25 * widest**0.75 if fine else typical**0.75 * widest**0.25
        scale = jnp.stack([stretch * middle for stretch in stretches])
        scale = jnp.concatenate([scale, -scale]) if many and self._halves else scale
        return Scaling(scale, jnp.zeros_like(scale))

    def multiple(self, factor: Array | int) -> Array | float:
        return (2 * factor + 1) / self.format.divisor

    def stored(self, wanted: Scaling, units: Scaling) -> Scaling:
        scale = super().stored(wanted._replace(scale=jnp.abs(wanted.scale)), units).scale
        return wanted._replace(scale=jnp.copysign(scale, wanted.scale) if self._halves else scale)

    def nearest(self, x: Weights, importance: Weights, scaling: Scaling) -> tuple[Codes, Weights]:
        book = codebooks.entries(self.format.name).astype(np.float32)
        wanted = x * inverse(jnp.abs(scaling.scale))[None]
        importance, negative = jnp.broadcast_to(importance, wanted.shape), jnp.zeros(wanted.shape, bool)
        if self.format.has_signs:
            negative = wanted < 0
        if self.format.name in _EVEN_SIGNS:
            cheapest = jax.nn.one_hot((importance * jnp.abs(wanted)).argmin(0), 8, dtype=bool, axis=0)
            negative ^= cheapest & (negative.sum(0, keepdims=True) % 2 == 1)
        sign = jnp.where(negative, -1.0, 1.0)
        if not self._halves:
            index = _search(book, sign * wanted, importance)
        else:
            (first, second), flipped = np.split(book, 2), jnp.signbit(scaling.scale)[None]
            shift = jnp.where(flipped, first[0, 0] - second[0, 0], 0)
            index = _search(first, wanted + shift, importance) + jnp.where(flipped, len(first), 0)
            sign = jnp.where(flipped, -sign, sign)
        level = jnp.moveaxis(jnp.asarray(book)[index], -1, 1).reshape(wanted.shape)
        return 2 * index.repeat(book.shape[1], 0) + negative.astype(jnp.int32), sign * level


def _search(book: Float[np.ndarray, "entries size"], x: Weights, importance: Weights) -> Codes:
    """The nearest entry for each run of weights, by one matrix product."""
    x, importance = (jnp.moveaxis(a.reshape(-1, book.shape[1], *x.shape[1:]), 1, -1) for a in (x, importance))
    terms = jnp.concatenate([importance, importance * x, (importance * x * x).sum(-1, keepdims=True)], -1)
    distances = jnp.matmul(
        terms, np.hstack([book**2, -2 * book, np.ones_like(book[:, :1])]).T, precision="highest"
    )
    # With the index in a distance's lowest bits, a minimum does, which is far faster than argmin.
    index = np.arange(len(book), dtype=np.int32).reshape(*[1] * (x.ndim - 1), -1)
    return (jnp.abs(distances).view(jnp.int32) & -len(book) | index).min(-1) % len(book)


def inverse(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(x == 0, 0, jnp.reciprocal(x))


def _half(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """In integers' arithmetic, since XLA may drop a conversion to f16 and back."""
    x = jnp.clip(x, -_LARGEST_HALF, _LARGEST_HALF)
    return jnp.where(jnp.abs(x) < 2**-14, jnp.round(x * 2**24) / 2**24, jax.lax.reduce_precision(x, 8, 10))
