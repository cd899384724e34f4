"""The code books of the IQ1 to IQ3 formats, which come from gguf-py."""

from functools import cache

import gguf
import numpy as np
from jaxtyping import Int8, UInt32

SIGN_BITS = (0, 4, 1, 5, 2, 6, 3, 7)
"""Value i of a run has its sign in byte `i % 4`, at bit `SIGN_BITS[i // 4]`. One shift then brings those of
eight neighbours to the top of the nibbles that `packed` gives them."""


@cache
def entries(name: str) -> Int8[np.ndarray, "entries values"]:
    """The levels that each index of this format stands for, before signs."""
    quant = getattr(gguf.quants, name)
    quant.init_grid()
    grid = quant.grid.reshape(quant.grid_shape)
    if hasattr(quant, "delta"):  # IQ1 adds or subtracts it, and which is our index's top bit
        grid = np.vstack([grid + quant.delta, grid - quant.delta]) / quant.delta
    return grid.astype(np.int8)


@cache
def levels(name: str) -> tuple[int, ...]:
    """What each nibble of `packed` stands for. Its top bit negates it."""
    own = np.resize(np.unique(entries(name)), 8).tolist()
    return (*own, *(-level for level in own))


@cache
def packed(name: str) -> UInt32[np.ndarray, " entries"]:
    """For the kernels: each entry as a word, with value i in byte `i % 4`, nibble `i // 4`."""
    nibbles = np.searchsorted(np.unique(entries(name)), entries(name)).astype(np.uint8).view(np.uint32)
    return nibbles[:, 0] | nibbles[:, 1] << 4 if nibbles.shape[1] > 1 else nibbles[:, 0]
