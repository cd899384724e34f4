"""What is added to the second moment of a matrix's inputs, to stand for the text that calibration lacks.

Other text takes other directions, so the damping is far above GPTQ's usual hundredth, and grows as tokens get
fewer. A matrix has learnt to read all that it met in training, so its columns are taken to vary together
partly as they do in its own rows, and the more so the more rows it has. The constants were tuned on
SmolLM2-135M and 1.7B, with news against prose and code.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxir.convert.quantise.grids import inverse
from jaxir.convert.quantise.matrices import Matrix
from jaxir.convert.quantise.moments import Moments, Sample, moments_of

_MOST_ROWS_A_COLUMN = 8


def damping_of(matrix: Matrix, moments: Moments) -> Float[Array, "columns columns"]:
    step = -(-len(matrix.blocks) // (_MOST_ROWS_A_COLUMN * matrix.columns))
    rows = len(values := matrix.values(slice(None, None, step)))
    own = moments_of(np.ones(rows, np.float32), Sample(jnp.asarray(values[None]), np.arange(rows)))
    strength, share = 0.12 + 0.3 * matrix.columns / moments.rows, rows / (2 * rows + 4 * matrix.columns)
    return _mixed(moments.second, own.second, strength, share)


def typical(diagonal: Float[Array, " columns"]) -> Float[Array, ""]:
    return jnp.maximum(jnp.median(diagonal), 1e-6 * diagonal.mean())


@jax.jit
def _mixed(
    second: Float[Array, "columns columns"],
    own: Float[Array, "columns columns"],
    strength: float,
    share: float,
) -> Float[Array, "columns columns"]:
    """Its diagonal follows `second`, and its correlations are a share of those in `own`."""
    diagonal = strength * (4 * jnp.diagonal(second) + 14 * typical(jnp.diagonal(second)))
    scale = jnp.sqrt(share * diagonal) * inverse(jnp.sqrt(jnp.diagonal(own)))
    return jnp.diag((1 - share) * diagonal) + scale[:, None] * own * scale[None]
