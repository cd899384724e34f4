"""Moves codes between the bits of bytes.

Codes are handled four to a 32-bit word, with the blocks as the last axis, which keeps NumPy's inner
loops long.
"""

import numpy as np
from jaxtyping import Shaped, UInt8, UInt32

Blocks = UInt8[np.ndarray, "blocks bytes"]
Words = UInt32[np.ndarray, "words blocks"]
Fields = dict[str, Shaped[np.ndarray, "_ _"]]

EACH_BYTE = 0x01010101


def pieces(part: Blocks, bits: int) -> list[Blocks]:
    """Every byte's lowest `bits` bits, then its next, and so on."""
    return [part >> shift & 2**bits - 1 for shift in range(0, 8, bits)]


def in_order(part: Blocks, bits: int) -> Blocks:
    """The pieces of the first byte, then those of the second, and so on."""
    return np.dstack(pieces(part, bits)).reshape(len(part), -1)


def as_words(part: Blocks) -> Words:
    return np.ascontiguousarray(np.ascontiguousarray(part).view(np.uint32).T)


def replane(part: Blocks, bits: int, stride: int) -> UInt32[np.ndarray, "blocks words"]:
    """ggml's planes hold, in one byte, codes that are `stride` apart; ours, `4 * bits` apart."""
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[None, :, None, None]
    codes = as_words(part).reshape(-1, 1, stride // 4, len(part)) >> shifts & (2**bits - 1) * EACH_BYTE
    return _plane_of_words(codes.reshape(-1, len(part)), bits)


def as_plane(codes: UInt8[np.ndarray, "blocks *codes"], bits: int) -> UInt32[np.ndarray, "blocks words"]:
    return _plane_of_words(as_words(codes.reshape(len(codes), -1)), bits)


def _plane_of_words(codes: Words, bits: int) -> UInt32[np.ndarray, "blocks words"]:
    shifts, blocks = np.arange(0, 8, bits, dtype=np.uint32)[None, :, None, None], codes.shape[1]
    plane = np.bitwise_or.reduce(codes.reshape(-1, 8 // bits, bits, blocks) << shifts, axis=1)
    return plane.reshape(-1, blocks).T
