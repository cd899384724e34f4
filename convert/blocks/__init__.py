"""Takes ggml's blocks apart into the fields of `jaxir.ops.formats`, and joins them. No value changes."""

from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jaxtyping import Int, UInt8

from jaxir.convert.blocks import indexed, scalar
from jaxir.convert.blocks.bits import Blocks, Fields
from jaxir.ops.formats import FORMATS, Format

__all__ = ["Fields", "join_fields", "split_fields"]

_SPLITTERS = scalar.SPLITTERS | indexed.SPLITTERS
_BLOCKS_AT_ONCE = 4096


def split_fields(format: Format, rows: UInt8[np.ndarray, "rows row_bytes"]) -> Fields:
    """Each field as [rows, elements]."""
    if not format.low_bits:
        padded = (
            np.pad(rows, ((0, 0), (0, missing))) if (missing := -rows.shape[1] % format.block_bytes) else rows
        )
        return {"values": np.ascontiguousarray(padded).view(format.fields["values"].dtype)}
    fields = _SPLITTERS[format.name](rows.reshape(-1, _stored_bytes(format)))
    return {
        name: np.ascontiguousarray(fields[name]).view(spec.dtype).reshape(len(rows), -1)
        for name, spec in format.fields.items()
    }


def join_fields(format: Format, fields: Fields) -> UInt8[np.ndarray, "rows row_bytes"]:
    """The inverse of `split_fields`, but for the padding of unquantised rows."""
    if not format.low_bits:
        return np.ascontiguousarray(fields["values"]).view(np.uint8)
    if format.name == "TQ1_0":  # whose bytes are numbers in base 3
        two_bits = join_fields(FORMATS["TQ2_0"], fields).reshape(-1, 66)
        return _in_base_3(two_bits).reshape(len(fields["low"]), -1)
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

    Gives the fields of a block of zeros, and for each bit of a block its first place among theirs. Later ones
    are copies, or the parity of seven signs.
    """
    bits = 8 * _stored_bytes(format)
    probes = np.packbits(np.eye(1 + bits, bits, -1, np.uint8), axis=1, bitorder="little")
    parts = _by_block(format, split_fields(format, probes))
    changes = np.unpackbits(parts[1:] ^ parts[:1], axis=1, bitorder="little")
    return parts[:1], changes.argmax(1).reshape(-1, 8)


def _by_block(format: Format, fields: Fields) -> Blocks:
    arrays = ((np.ascontiguousarray(fields[name]), spec) for name, spec in format.fields.items())
    return np.hstack([array.view(np.uint8).reshape(-1, spec.nbytes) for array, spec in arrays])


def _in_base_3(tq2_0: Blocks) -> Blocks:
    unscaled = np.hstack([tq2_0[:, :-2], np.ones((len(tq2_0), 1), np.float16).view(np.uint8)])
    chunks = np.array_split(unscaled, -(-len(tq2_0) // _BLOCKS_AT_ONCE))
    blocks = np.vstack(
        [gguf.quantize(gguf.dequantize(each, Storage.TQ2_0), Storage.TQ1_0) for each in chunks]
    )
    return np.hstack([blocks[:, :-2], tq2_0[:, -2:]])


def _stored_bytes(format: Format) -> int:
    return gguf.GGML_QUANT_SIZES[Storage[format.name]][1]
