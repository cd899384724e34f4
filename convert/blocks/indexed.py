"""Takes apart the blocks whose codes are indices into a code book."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Integer, UInt32

from jaxir.convert.blocks.bits import Blocks, Fields, as_plane, in_order
from jaxir.ops.codebooks import SIGN_BITS

# A byte of signs, moved to where the first quarter of a run keeps them. An eighth makes seven's parity even.
_EIGHT_SIGNS = np.array(
    [sum((n >> t & 1) << (t % 4 * 8 + SIGN_BITS[t // 4]) for t in range(8)) for n in range(256)], np.uint32
)
_SEVEN_SIGNS = _EIGHT_SIGNS[[n | n.bit_count() % 2 << 7 for n in range(128)]]


def _iq1_s(blocks: Blocks) -> Fields:
    rest = np.ascontiguousarray(blocks[:, 34:]).view(np.uint16)
    high = np.dstack([rest >> shift & 7 | rest >> 12 & 8 for shift in (0, 3, 6, 9)]).astype(np.uint8)
    factors = _pairs(blocks[:, 35::2] >> 4 & 7)
    return {
        "scale": blocks[:, :2],
        "scale_factors": factors,
        "low": blocks[:, 2:34],
        "high": as_plane(high, 4),
    }


def _iq1_m(blocks: Blocks) -> Fields:
    rest = np.ascontiguousarray(blocks[:, 48:]).view(np.uint16)
    factors = np.dstack([rest >> shift & 7 for shift in (0, 3, 6, 9)]).astype(np.uint8).reshape(-1, 16)
    return {
        "low": blocks[:, :32],
        "high": as_plane(in_order(blocks[:, 32:48], 4), 4),
        "scale_factors": _pairs(factors),
        "scale": _pairs(blocks[:, 49::2] >> 4),
    }


def _iq2_xxs(blocks: Blocks) -> Fields:
    runs = np.ascontiguousarray(blocks[:, 2:]).view(np.uint32)
    return {"scale": blocks[:, :2], "low": runs[:, 0::2]} | _signs_and_factors(runs[:, 1::2])


def _iq2_xs(blocks: Blocks) -> Fields:
    rest = blocks[:, 3:66:2]
    return {
        "scale": blocks[:, :2],
        "low": blocks[:, 2:66:2],
        "high": as_plane(rest & 1, 1),
        "signs": _signs([rest[:, n::4] >> 1 for n in range(4)], _SEVEN_SIGNS),
        "scale_factors": blocks[:, 66:],
    }


def _iq2_s(blocks: Blocks) -> Fields:
    return {
        "scale": blocks[:, :2],
        "low": blocks[:, 2:34],
        "signs": _signs([blocks[:, 34 + n : 66 : 4] for n in range(4)], _EIGHT_SIGNS),
        "high": as_plane(in_order(blocks[:, 66:74], 2), 2),
        "scale_factors": blocks[:, 74:],
    }


def _iq3_xxs(blocks: Blocks) -> Fields:
    runs = np.ascontiguousarray(blocks[:, 66:]).view(np.uint32)
    return {"scale": blocks[:, :2], "low": blocks[:, 2:66]} | _signs_and_factors(runs)


def _iq3_s(blocks: Blocks) -> Fields:
    return {
        "scale": blocks[:, :2],
        "low": blocks[:, 2:66],
        "high": as_plane(np.unpackbits(blocks[:, 66:74], axis=1, bitorder="little"), 1),
        "signs": _signs([blocks[:, 74 + n : 106 : 4] for n in range(4)], _EIGHT_SIGNS),
        "scale_factors": blocks[:, 106:],
    }


def _signs_and_factors(runs: UInt32[np.ndarray, "blocks 8"]) -> Fields:
    """A word has four times seven signs, below a factor."""
    signs = _signs([runs >> 7 * n & 127 for n in range(4)], _SEVEN_SIGNS)
    return {"signs": signs, "scale_factors": _pairs((runs >> 28).astype(np.uint8))}


def _signs(
    quarters: list[Integer[np.ndarray, "blocks 8"]], table: UInt32[np.ndarray, " _"]
) -> UInt32[np.ndarray, "blocks 8"]:
    """From ggml's signs for each quarter of each run."""
    return np.bitwise_or.reduce([table.take(signs) << n for n, signs in enumerate(quarters)])


def _pairs(nibbles: Blocks) -> Blocks:
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


SPLITTERS: dict[str, Callable[[Blocks], Fields]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
