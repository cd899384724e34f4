"""Takes ggml's blocks apart into the fields of `jaxir.ops.formats`, and puts them together. No value changes.

Codes are handled four to a 32-bit word, with the blocks as the last axis, which keeps NumPy's inner
loops long.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from jaxtyping import Int, Int8, Shaped, UInt8, UInt32

from jaxir.ops.formats import Format

Blocks = UInt8[np.ndarray, "blocks bytes"]
Words = UInt32[np.ndarray, "words blocks"]
Fields = dict[str, Shaped[np.ndarray, "_ _"]]

_BLOCKS_AT_ONCE = 4096
_EACH_BYTE = 0x01010101
# Bit t of a byte, moved to where a one-bit plane keeps code t.
_SPREAD = np.array(
    [sum((n >> t & 1) << (t % 4 * 8 + t // 4) for t in range(8)) for n in range(256)], np.uint32
)


def split_fields(format: Format, rows: UInt8[np.ndarray, "rows row_bytes"]) -> Fields:
    """Each field as [rows, elements]."""
    if not format.low_bits:
        padded = (
            np.pad(rows, ((0, 0), (0, missing))) if (missing := -rows.shape[1] % format.block_bytes) else rows
        )
        return {"values": np.ascontiguousarray(padded).view(format.fields["values"].dtype)}
    size, split = _SPLITTERS[format.name]
    fields = split(rows.reshape(-1, size))
    return {
        name: np.ascontiguousarray(fields[name]).view(spec.dtype).reshape(len(rows), -1)
        for name, spec in format.fields.items()
    }


def join_fields(format: Format, fields: Fields) -> UInt8[np.ndarray, "rows row_bytes"]:
    """The inverse of `split_fields`, but for the padding of unquantised rows."""
    if not format.low_bits:
        return np.ascontiguousarray(fields["values"]).view(np.uint8)
    blank, places = _bit_places(format)
    parts = _by_block(format, fields) ^ blank
    blocks = np.empty((len(parts), len(places)), np.uint8)
    for start in range(0, len(parts), _BLOCKS_AT_ONCE):
        chunk = np.ascontiguousarray(parts[start : start + _BLOCKS_AT_ONCE].T)
        bits = (
            (chunk[at // 8] >> (at % 8).astype(np.uint8)[:, None] & 1) << n for n, at in enumerate(places.T)
        )
        blocks[start : start + _BLOCKS_AT_ONCE] = sum(bits, np.uint8(0)).T
    return blocks.reshape(len(fields["low"]), -1)


@cache
def _bit_places(format: Format) -> tuple[Blocks, Int[np.ndarray, "bytes 8"]]:
    """Splitting only moves bits and flips some, so it is undone by seeing where each goes.

    Gives the fields of a block of zeros, and for each bit of a block its place among theirs.
    """
    bits = 8 * _SPLITTERS[format.name][0]
    probes = np.packbits(np.eye(1 + bits, bits, -1, np.uint8), axis=1, bitorder="little")
    parts = _by_block(format, split_fields(format, probes))
    changes = np.unpackbits(parts[1:] ^ parts[:1], axis=1, bitorder="little")
    return parts[:1], changes.argmax(1).reshape(-1, 8)


def _by_block(format: Format, fields: Fields) -> Blocks:
    arrays = ((np.ascontiguousarray(fields[name]), spec) for name, spec in format.fields.items())
    return np.hstack([array.view(np.uint8).reshape(-1, spec.nbytes) for array, spec in arrays])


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
        "low": _replane(blocks[:, 16:80], bits=2, stride=32),
        "scale": blocks[:, 80:82],
        "base": _negated(blocks[:, 82:]),
    }


def _q3_k(blocks: Blocks) -> Fields:
    low, high = (np.hstack(_pieces(*each)) for each in ((blocks[:, 96:104], 4), (blocks[:, 104:108], 2)))
    return {
        "high": _replane(blocks[:, :32], bits=1, stride=32),
        "low": _replane(blocks[:, 32:96], bits=2, stride=32),
        "scale_factors": (low | high << 4) - 32,
        "scale": blocks[:, 108:],
    }


def _q4_k(blocks: Blocks) -> Fields:
    scale_bytes, base_bytes, last_bytes = _words(blocks[:, 4:16])
    return {
        "scale": blocks[:, :2],
        "base": _negated(blocks[:, 2:4]),
        "scale_factors": _six_bit_factors(scale_bytes, last_bytes),
        "base_factors": _six_bit_factors(base_bytes, last_bytes >> 4),
        "low": _replane(blocks[:, -128:], bits=4, stride=32),
    }


def _q5_k(blocks: Blocks) -> Fields:
    return _q4_k(blocks) | {"high": _replane(blocks[:, 16:48], bits=1, stride=32)}


def _q6_k(blocks: Blocks) -> Fields:
    return {
        "low": _replane(blocks[:, :128], bits=4, stride=64),
        "high": _replane(blocks[:, 128:192], bits=2, stride=32),
        "scale_factors": blocks[:, 192:208],
        "scale": blocks[:, 208:],
    }


def _iq4_xs(blocks: Blocks) -> Fields:
    low, high = (
        np.dstack(_pieces(*each)).reshape(-1, 8) for each in ((blocks[:, 4:8], 4), (blocks[:, 2:4], 2))
    )
    return {"scale": blocks[:, :2], "scale_factors": (low | high << 4) - 32, "low": blocks[:, 8:]}


def _mxfp4(blocks: Blocks) -> Fields:
    return {"exponent": blocks[:, :1], "low": blocks[:, 1:]}


def _negated(half: Blocks) -> Blocks:
    """ggml's K formats subtract their base."""
    return half ^ np.array([[0, 0x80]], np.uint8)


def _pieces(part: Blocks, bits: int) -> list[Blocks]:
    """Every byte's lowest `bits` bits, then its next, and so on."""
    return [part >> shift & 2**bits - 1 for shift in range(0, 8, bits)]


def _words(part: Blocks) -> Words:
    return np.ascontiguousarray(np.ascontiguousarray(part).view(np.uint32).T)


def _six_bit_factors(
    own: UInt32[np.ndarray, " blocks"], nibbles: UInt32[np.ndarray, " blocks"]
) -> Int8[np.ndarray, "blocks 8"]:
    """The first four are the low bits of `own`. The others are its two top bits above a nibble."""
    later = nibbles & 0x0F * _EACH_BYTE | own >> 2 & 0x30 * _EACH_BYTE
    return np.stack([own & 0x3F * _EACH_BYTE, later], 1).view(np.int8)


def _replane(part: Blocks, bits: int, stride: int) -> UInt32[np.ndarray, "blocks words"]:
    """ggml's planes hold, in one byte, codes that are `stride` apart; ours, `4 * bits` apart."""
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[None, :, None, None]
    codes = _words(part).reshape(-1, 1, stride // 4, len(part)) >> shifts & (2**bits - 1) * _EACH_BYTE
    plane = np.bitwise_or.reduce(codes.reshape(-1, 8 // bits, bits, len(part)) << shifts, axis=1)
    return plane.reshape(-1, len(part)).T


_SPLITTERS: dict[str, tuple[int, Callable[[Blocks], Fields]]] = {
    "Q8_0": (34, _q8_0),
    "Q4_0": (18, _q4_0),
    "Q4_1": (20, _q4_1),
    "Q5_0": (22, _q5_0),
    "Q5_1": (24, _q5_1),
    "Q2_K": (84, _q2_k),
    "Q3_K": (110, _q3_k),
    "Q4_K": (144, _q4_k),
    "Q5_K": (176, _q5_k),
    "Q6_K": (210, _q6_k),
    "IQ4_NL": (18, _q4_0),
    "IQ4_XS": (136, _iq4_xs),
    "MXFP4": (17, _mxfp4),
}
