"""What an embedder gives."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32


@dataclass(frozen=True, eq=False)
class Embeddings:
    """Each field has an entry for each text, in the order given. A lone text counts as a list of one."""

    vectors: Float32[np.ndarray, "texts dimensions"]
    token_counts: tuple[int, ...]
    """The tokens that were embedded, with those that the model puts around a text."""
    truncated: tuple[bool, ...]
    """Whether the end of the text was left out."""
