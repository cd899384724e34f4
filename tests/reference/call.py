"""What an op is given besides its inputs."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Sequence:
    """One run over one sequence. `segment` and `is_state` are the codes of section 6.8.2, by position."""

    weights: dict
    length: int
    dtype: type
    segment: np.ndarray | None = None
    is_state: np.ndarray | None = None
    margin: float = math.inf

    def choose(self, scores, count):
        """A mask of each row's `count` largest scores, ties to the lower index. Notes how close it was."""
        order = np.argsort(-scores, axis=-1, kind="stable")
        if count < scores.shape[-1]:
            ranked = np.take_along_axis(scores, order, axis=-1)
            self.margin = min(self.margin, float((ranked[:, count - 1] - ranked[:, count]).min()))
        return np.argsort(order, axis=-1) < count


@dataclass
class Call:
    """One node's run over the rows at `positions`. Indexing it gives the node's attributes."""

    node: dict
    sequence: Sequence
    positions: np.ndarray | None = None
    state: dict = field(default_factory=dict)

    def __getitem__(self, attribute):
        return self.node[attribute]

    def get(self, attribute, default=None):
        return self.node.get(attribute, default)

    def read(self, name):
        """The tensor of this name."""
        return np.asarray(self.sequence.weights[name], self.sequence.dtype)

    def tensor(self, attribute):
        """The tensor that this attribute names."""
        return self.read(self[attribute])

    def biased(self, x):
        return x if self.get("bias") is None else x + self.tensor("bias")
