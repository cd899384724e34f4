"""Lays codes and scalings out as ggml's blocks."""

import ml_dtypes
import numpy as np
from jaxtyping import Array, Float, Int, Integer, UInt8

from jaxir.convert.blocks import Fields, join_fields
from jaxir.convert.quantise.grids import Codebook, Grid, Scaling
from jaxir.ops.codebooks import SIGN_BITS
from jaxir.ops.formats import RUN

Blocks = UInt8[np.ndarray, "rows row_bytes"]


def encode(grid: Grid, codes: Int[np.ndarray, "rows columns"], scaling: Scaling, units: Scaling) -> Blocks:
    """`scaling` and `units` are [rows, groups]."""
    format, fields = grid.format, _scaling_fields(grid, scaling, units)
    if isinstance(grid, Codebook):
        negative = (codes & 1).astype(np.uint8).reshape(len(codes), -1, len(SIGN_BITS), 4)
        signs = np.bitwise_or.reduce(negative << np.array(SIGN_BITS, np.uint8)[:, None], 2)
        fields["signs"], codes = signs.reshape(len(codes), -1), codes[:, :: grid.format.entry] >> 1
    fields["low"] = _plane(codes, format.low_bits)
    if format.high_bits:
        fields["high"] = _plane(codes >> format.low_bits, format.high_bits)
    return join_fields(format, {name: fields[name] for name in format.fields})


def _scaling_fields(grid: Grid, scaling: Scaling, units: Scaling) -> Fields:
    format, scale = grid.format, np.asarray(scaling.scale)
    if format.has_exponent:
        return {"exponent": (np.frexp(scale)[1] + 127).astype(np.uint8)}
    if format.has_float_factors:
        return {"scale_factors": (2 * scale).astype(ml_dtypes.float8_e4m3fn).view(np.int8)}
    if not grid.factors:
        return {name: np.asarray(each, np.float16) for name, each in scaling._asdict().items()}

    def factors(wanted: Float[Array, "rows groups"], unit: Float[Array, "rows groups"]) -> np.ndarray:
        whole = np.asarray(grid.factor(wanted, unit)).astype(np.int8)
        return whole[:, ::2] | whole[:, 1::2] << 4 if format.factor_bits == 4 else whole

    groups = format.block // grid.group
    return {name: np.asarray(each, np.float16)[:, ::groups] for name, each in units._asdict().items()} | {
        "scale_factors": factors(
            abs(scaling.scale) if isinstance(grid, Codebook) else scaling.scale, units.scale
        ),
        "base_factors": factors(scaling.base, units.base),
    }


def _plane(codes: Integer[np.ndarray, "rows codes"], bits: int) -> UInt8[np.ndarray, "rows bytes"]:
    """The inverse of `unpack_plane`, for the codes' lowest bits."""
    runs = (codes.astype(np.uint8) & 2**bits - 1).reshape(len(codes), -1, 8 // bits, RUN * bits // 8)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(runs << shifts, 2).reshape(len(codes), -1)
