"""The paged key/value cache. A sequence's cell c lies in page `table[c // PAGE]`, at `c % PAGE`."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, Int, Shaped

from jaxir.ops.formats import RUN, unpack_plane, widen
from jaxir.ops.packed import Index

PAGE = 32
CACHE_FORMATS = {"f32": "float32", "f16": "float16", "bf16": "uint16", "q8": "uint8", "q4": "uint8"}
_CODE_BITS = {"q8": 8, "q4": 4}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pool:
    """Pages for several layers. Keys lie across the cells, so that one vector scores many at once.

    Vectors are padded to runs of 32. The quantised formats have an f16 scale for each run; the others
    have scale arrays of size zero. Where a value is the start of its key, `values` has size zero too.
    """

    keys: Shaped[Array, "layers pages heads _ 32"]
    key_scales: Float[Array, "layers _ heads _ 32"]
    values: Shaped[Array, "layers _ heads 32 _"]
    value_scales: Float[Array, "layers _ heads 32 _"]
    format: str = field(metadata={"static": True})

    @staticmethod
    def empty(layers: int, heads: int, key_dim: int, value_dim: int, pages: int, format: str) -> "Pool":
        key_runs, value_runs = -(-key_dim // RUN), -(-value_dim // RUN)
        codes, scales = RUN * _CODE_BITS.get(format, 8) // 8, int(format in _CODE_BITS)

        def plane(height: int, width: int, dtype: str) -> Array:
            # XLA turns an empty array into a constant and prints it, a pair of braces for each row.
            return jnp.zeros((layers, pages if height * width else 0, heads, height, width), dtype)

        return Pool(
            plane(key_runs * codes, PAGE, CACHE_FORMATS[format]),
            plane(key_runs * scales, PAGE, "float16"),
            plane(PAGE, value_runs * codes, CACHE_FORMATS[format]),
            plane(PAGE, value_runs * scales, "float16"),
            format,
        )

    @staticmethod
    def holding(
        k: Float[Array, "layers pages 32 heads dim"],
        v: Float[Array, "layers pages 32 heads value_dim"],
        format: str,
    ) -> "Pool":
        def planes(x: Array, *order: int) -> list[Array]:
            encoded = _encode(x.reshape(-1, *x.shape[3:]), format)
            return [each.reshape(*x.shape[:4], each.shape[2]).transpose(0, 1, *order) for each in encoded]

        keys, key_scales = planes(k, 3, 4, 2)
        values, value_scales = planes(v, 3, 2, 4)
        scaled = slice(None if format in _CODE_BITS else 0)
        return Pool(keys, key_scales[:, scaled], values, value_scales[:, scaled], format)

    def converted(self, format: str) -> "Pool":
        """The same cells in another format. Those that came from that format keep their numbers."""
        layers, pages = map(jnp.arange, self.keys.shape[:2])
        k, v = (x[:, 0].swapaxes(2, 3) for x in jax.vmap(self.read, (0, None))(layers, pages[None]))
        pool = Pool.holding(k, v, format)
        if self.values.size:
            return pool
        return replace(pool, values=pool.values[:, :0, ..., :0], value_scales=self.value_scales)

    def write(
        self,
        layer: Index,
        pages: Int[Array, " rows"],
        offsets: Int[Array, " rows"],
        k: Float[Array, "rows heads key_dim"],
        v: Float[Array, "rows heads value_dim"],
    ) -> "Pool":
        """Store one cell for each row whose page is not negative."""
        pages = jnp.where(pages < 0, self.keys.shape[1], pages)
        arrays = {}
        for names, x, at in (
            (("keys", "key_scales"), k, (layer, pages, slice(None), slice(None), offsets)),
            (("values", "value_scales"), v, (layer, pages, slice(None), offsets)),
        ):
            for name, encoded in zip(names, _encode(x, self.format), strict=True):
                array = getattr(self, name)
                arrays[name] = array.at[at].set(encoded, mode="drop") if array.size else array
        return replace(self, **arrays)

    def read(
        self, layer: Index, pages: Int[Array, "groups n"]
    ) -> tuple[Float[Array, "groups n heads 32 _"], Float[Array, "groups n heads 32 _"]]:
        """The keys and values of whole pages, still padded."""

        def take(array: Shaped[Array, "layers pages *page"]) -> Shaped[Array, "groups n *page"]:
            return (
                array[layer, pages] if array.size else jnp.zeros(pages.shape + array.shape[2:], array.dtype)
            )

        keys = _decode(take(self.keys).mT, take(self.key_scales).mT, self.format)
        if not self.values.size:
            return keys, keys
        return keys, _decode(take(self.values), take(self.value_scales), self.format)

    def read_keys(
        self, layer: Index, pages: Int[Array, " rows"], offsets: Int[Array, " rows"]
    ) -> Float[Array, "rows heads _"]:
        """Those of one cell for each row, still padded."""
        codes = self.keys[layer, pages, :, :, offsets]
        scales = self.key_scales[layer, pages, :, :, offsets] if self.key_scales.size else codes[..., :0]
        return _decode(codes, scales.astype(jnp.float16), self.format)


def _encode(
    x: Float[Array, "rows heads dim"], format: str
) -> tuple[Shaped[Array, "rows heads _"], Float[Array, "rows heads _"]]:
    """What a format cannot hold becomes NaN: the number itself, or the scale of its run."""
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % RUN)))
    if format not in _CODE_BITS:
        stored = _narrow(x, jnp.bfloat16 if format == "bf16" else CACHE_FORMATS[format])
        return stored.view(CACHE_FORMATS[format]), x[..., :0].astype(jnp.float16)
    # Each run's value of largest magnitude becomes the code 0, which stands for -zero.
    zero = 2 ** (_CODE_BITS[format] - 1)
    runs = x.reshape(*x.shape[:2], -1, RUN)
    peaks = jnp.take_along_axis(runs, jnp.abs(runs).argmax(-1, keepdims=True), -1)  # NaN, if there is one
    scales = _narrow(peaks / -zero, jnp.float16)
    levels = jnp.where(scales == 0, 0, jnp.rint(runs / widen(scales)))
    codes = jnp.clip(levels + zero, 0, 2 * zero - 1).astype(jnp.uint8)
    if format == "q4":
        codes = codes[..., : RUN // 2] | codes[..., RUN // 2 :] << 4
    return codes.reshape(*x.shape[:2], -1), scales[..., 0]


def _decode(
    codes: Shaped[Array, "*cells _"], scales: Float[Array, "*cells _"], format: str
) -> Float[Array, "*cells dim"]:
    if format not in _CODE_BITS:
        return widen(codes)
    bits = _CODE_BITS[format]
    levels = widen(unpack_plane(codes, bits)) - 2 ** (bits - 1)
    return (levels.reshape(*scales.shape, RUN) * widen(scales)[..., None]).reshape(levels.shape)


def _narrow(x: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """NaN and not infinity, since an infinite key could score as one that is merely ignored."""
    return jnp.where(jnp.abs(x) <= float(jnp.finfo(dtype).max), x, jnp.nan).astype(dtype)
