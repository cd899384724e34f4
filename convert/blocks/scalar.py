"""Takes apart the blocks that have a code for each value."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Int8, UInt32

from jaxir.convert.blocks.bits import EACH_BYTE, Blocks, Fields, as_plane, as_words, in_order, pieces, replane

# Bit t of a byte, moved to where a one-bit plane keeps code t.
_SPREAD = np.array(
    [sum((n >> t & 1) << (t % 4 * 8 + t // 4) for t in range(8)) for n in range(256)], np.uint32
)


def _q8_0(blocks: Blocks) -> Fields:
    return {"scale": blocks[:, :2], "low": (blocks ^ 0x80)[:, 2:]}


def _q4_0(blocks: Blocks) -> Fields:
    return {"scale": blocks[:, :2], "low": blocks[:, -16:]}


def _q4_1(blocks: Blocks) -> Fields:
    return _q4_0(blocks) | {"base": blocks[:, 2:4]}


def _q5_0(blocks: Blocks) -> Fields:
    high = np.bitwise_or.reduce([_SPREAD[blocks[:, byte - 20]] << 2 * byte for byte in range(4)])
    return _q4_0(blocks) | {"high": high}


def _q5_1(blocks: Blocks) -> Fields:
    return _q5_0(blocks) | {"base": blocks[:, 2:4]}


def _q2_k(blocks: Blocks) -> Fields:
    even, odd = blocks[:, 0:16:2], blocks[:, 1:16:2]
    return {
        "scale_factors": even & 15 | odd << 4,
        "base_factors": even >> 4 | odd & 0xF0,
        "low": replane(blocks[:, 16:80], bits=2, stride=32),
        "scale": blocks[:, 80:82],
        "base": _negated(blocks[:, 82:]),
    }


def _q3_k(blocks: Blocks) -> Fields:
    low, high = (np.hstack(pieces(*each)) for each in ((blocks[:, 96:104], 4), (blocks[:, 104:108], 2)))
    return {
        "high": replane(blocks[:, :32], bits=1, stride=32),
        "low": replane(blocks[:, 32:96], bits=2, stride=32),
        "scale_factors": (low | high << 4) - 32,
        "scale": blocks[:, 108:],
    }


def _q4_k(blocks: Blocks) -> Fields:
    scale_bytes, base_bytes, last_bytes = as_words(blocks[:, 4:16])
    return {
        "scale": blocks[:, :2],
        "base": _negated(blocks[:, 2:4]),
        "scale_factors": _six_bit_factors(scale_bytes, last_bytes),
        "base_factors": _six_bit_factors(base_bytes, last_bytes >> 4),
        "low": replane(blocks[:, -128:], bits=4, stride=32),
    }


def _q5_k(blocks: Blocks) -> Fields:
    return _q4_k(blocks) | {"high": replane(blocks[:, 16:48], bits=1, stride=32)}


def _q6_k(blocks: Blocks) -> Fields:
    return {
        "low": replane(blocks[:, :128], bits=4, stride=64),
        "high": replane(blocks[:, 128:192], bits=2, stride=32),
        "scale_factors": blocks[:, 192:208],
        "scale": blocks[:, 208:],
    }


def _iq4_xs(blocks: Blocks) -> Fields:
    low, high = in_order(blocks[:, 4:8], 4), in_order(blocks[:, 2:4], 2)
    return {"scale": blocks[:, :2], "scale_factors": (low | high << 4) - 32, "low": blocks[:, 8:]}


def _mxfp4(blocks: Blocks) -> Fields:
    return {"exponent": blocks[:, :1], "low": blocks[:, 1:]}


def _nvfp4(blocks: Blocks) -> Fields:
    return {"scale_factors": blocks[:, :4], "low": replane(blocks[:, 4:], bits=4, stride=8)}


def _tq2_0(blocks: Blocks) -> Fields:
    return {"low": replane(blocks[:, :64], bits=2, stride=32), "scale": blocks[:, 64:]}


def _tq1_0(blocks: Blocks) -> Fields:
    """A byte is a fraction in base 3, so multiplying by 3 brings each digit to the top."""
    spans = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
    tops = np.hstack([part * np.uint8(3**n) for part, digits in spans for n in range(digits)])
    return {"low": as_plane((tops > 85).view(np.uint8) + (tops > 170), bits=2), "scale": blocks[:, 52:]}


def _negated(half: Blocks) -> Blocks:
    """ggml's K formats subtract their base."""
    return half ^ np.array([[0, 0x80]], np.uint8)


def _six_bit_factors(
    own: UInt32[np.ndarray, " blocks"], nibbles: UInt32[np.ndarray, " blocks"]
) -> Int8[np.ndarray, "blocks 8"]:
    """The first four are the low bits of `own`. The others are its two top bits above a nibble."""
    later = nibbles & 0x0F * EACH_BYTE | own >> 2 & 0x30 * EACH_BYTE
    return np.stack([own & 0x3F * EACH_BYTE, later], 1).view(np.int8)


SPLITTERS: dict[str, Callable[[Blocks], Fields]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "TQ1_0": _tq1_0,
    "TQ2_0": _tq2_0,
}
