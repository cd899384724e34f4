"""What a detector finds."""

from dataclasses import dataclass
from typing import NamedTuple

THRESHOLD = 0.9


class Box(NamedTuple):
    """In pixels of the upright image, from its top left corner. It may reach a little past the edges."""

    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Detection:
    label: str
    score: float
    """The label's probability, beside those of the others and of there being no object."""
    box: Box
