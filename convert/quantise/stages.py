"""Rounds a matrix a few rows at a time, each stage making up for the errors before it (as in YAQA).

One row can do so for another where their outputs move the predictions together. Those of one head's queries
or keys do, so it is enough to look within bands of neighbouring rows.
"""

from collections.abc import Callable

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jaxtyping import Array, Float

from jaxir.convert.quantise.encoding import Blocks
from jaxir.convert.quantise.matrices import Matrix

Bands = Float[np.ndarray | Array, "bands band band"]
"""The second moment of the gradient at a matrix's outputs, in blocks along its diagonal."""

_BAND, _STAGE = 256, 8
_WORTH_IT = 0.9  # stages are slower, and a smaller gain than this is mostly the sample's noise


def bands_of(slopes: Float[Array, "rows outputs"]) -> Bands:
    """Rows count about alike, since their sizes already weigh the moments of the inputs."""
    sizes = jnp.square(slopes).sum(1, keepdims=True)
    evened = slopes / jnp.sqrt(sizes + 0.1 * sizes.mean() + 1e-30)
    banded = jnp.pad(evened, ((0, 0), (0, -slopes.shape[1] % _BAND))).reshape(len(slopes), -1, _BAND)
    return jnp.einsum("rbi,rbj->bij", banded, banded)


def round_in_stages(
    matrix: Matrix, storage: Storage, rounded: Callable[[Matrix], Blocks], bands: Bands, count: int
) -> Blocks:
    """`bands` is a sum over `count` rows. `rounded` rounds each row of a matrix by itself."""
    rows, band = len(matrix.blocks), np.arange(len(bands))[:, None]
    spread = matrix.map(lambda _, x: np.linalg.norm(x.astype(np.float64), axis=1), 1024)
    spread = np.pad(spread + 1e-6 * spread.max(), (0, -rows % _BAND)).reshape(-1, _BAND)
    second = np.asarray(bands) * spread[:, :, None] * spread[:, None]  # a row's error follows its size
    diagonal = np.diagonal(second, 0, 1, 2)
    if not diagonal.any():
        return rounded(matrix)
    damping = (0.27 + 2 * _BAND / count) * (diagonal + np.median(diagonal[diagonal > 0]))
    order = np.argsort(-diagonal, 1, kind="stable")
    damped = (second + damping[:, None] * np.eye(_BAND))[band[..., None], order[..., None], order[:, None]]
    lower = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1].mT
    if np.square(np.diagonal(lower, 0, 1, 2)).sum() > (damping + _WORTH_IT * diagonal).sum():
        return rounded(matrix)

    lower = lower / np.where(spread > 0, spread, 1)[band, order][:, None]
    values = np.pad(matrix.values(slice(None)), ((0, -rows % _BAND), (0, 0)))
    errors = values.reshape(len(bands), _BAND, -1)[band, order]  # each row, until it is rounded
    stages = []
    for start in range(0, min(rows, _BAND), _STAGE):
        own = slice(start, start + _STAGE)
        shares = np.linalg.solve(lower[:, own, own], lower[:, own, :start]).astype(np.float32)
        stages.append(rounded(matrix.holding(np.concatenate(errors[:, own] + shares @ errors[:, :start]))))
        errors[:, own] -= gguf.dequantize(stages[-1], storage).reshape(len(bands), _STAGE, -1)
    blocks = np.concatenate([each.reshape(len(bands), _STAGE, -1) for each in stages], 1)
    return np.concatenate(blocks[band, np.argsort(order, 1)[:, :rows]])[:rows]
