"""The check on what a media model computes."""

from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike

from jaxir.errors import NonFiniteError


def check_finite(source: Path | str, what: str, *arrays: ArrayLike) -> None:
    if not all(np.isfinite(each).all() for each in arrays):
        raise NonFiniteError(f"{source} gave non-finite {what} (NaN or infinity): its weights may be corrupt")
