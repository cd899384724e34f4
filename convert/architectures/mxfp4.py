"""MXFP4 as safetensors hold it, moved into ggml's blocks. No value changes."""

import numpy as np
from gguf import GGMLQuantizationType as Storage
from jaxtyping import UInt8

from jaxir.convert.checkpoint import Tensor
from jaxir.errors import JaxirError

_CODE_BYTES = 16


def joined(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """The matrices of a layer's experts, from 32 four-bit codes and one exponent for each block."""
    if (
        {codes.storage, scales.storage} != {Storage.I8}
        or len(scales.shape) != 3
        or codes.shape != (*scales.shape, _CODE_BYTES)
    ):
        raise JaxirError(
            f"tensor {name!r} and its scales are not MXFP4, which needs U8 of the shapes "
            f"[experts, rows, blocks, 16] and [experts, rows, blocks]"
        )
    experts, rows, count = scales.shape

    def read() -> UInt8[np.ndarray, "experts rows row_bytes"]:
        blocks = np.empty((experts, rows, count, 1 + _CODE_BYTES), np.uint8)
        blocks[..., 0] = scales.read()
        # A byte holds two neighbouring codes here, and in ggml two that are 16 apart.
        for expert, pairs in zip(blocks, codes.read(), strict=True):
            early, late = pairs[..., :8], pairs[..., 8:]
            expert[..., 1::2] = early & 0x0F | late << 4
            expert[..., 2::2] = early >> 4 | late & 0xF0
        return blocks.reshape(experts, rows, -1)

    return Tensor((experts, rows, count * 2 * _CODE_BYTES), Storage.MXFP4, read)
