"""Chooses each matrix's type, so that a file of a given size loses least."""

from collections.abc import Collection, Mapping, Sequence

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jaxtyping import Float, Int

from jaxir.convert.checkpoint import Tensor
from jaxir.convert.quantise.imatrix import Importances
from jaxir.convert.quantise.matrices import Matrix, matrices_of
from jaxir.convert.quantise.mixes import Role
from jaxir.convert.quantise.plain import squared_errors
from jaxir.progress import track

_NAMES = (
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS IQ4_NL Q4_K Q5_K Q5_0 Q5_1 Q6_K Q8_0"
)
TYPES = tuple(Storage[name] for name in _NAMES.split())

Losses = Float[np.ndarray, " types"]

_SAMPLE = 2**14  # weights of each tensor that are rounded on trial
# Of the divergence at equal types, over all layers, roughly as it was measured on SmolLM2-135M and GPT-2.
_SHARES = {"head": 0.5, "table": 0.08, "query": 0.03, "key": 0.05, "value": 0.2, "output": 0.05, "down": 0.27}


def trial(
    experts: Sequence[tuple[Matrix, Float[np.ndarray, " columns"]]], by_row: Float[np.ndarray, " #rows"]
) -> tuple[float, Losses]:
    """The sum of a tensor's squares, and the squared error of each type as a share of that sum.

    Both are weighed by each column's importance and each row's share of `by_row`. The errors are measured on
    blocks that are drawn in proportion to their part in the sum.
    """
    block = 256 if len(experts[0][1]) % 256 == 0 else 32
    shares = np.broadcast_to(by_row / max(by_row.mean(), 1e-30), len(experts[0][0].blocks))
    shares = shares / len(shares)

    def squares(
        matrix: Matrix, importance: Float[np.ndarray, " columns"]
    ) -> Float[np.ndarray, "rows blocks"]:
        return matrix.map(lambda _, x: (x * x * importance).reshape(len(x), -1, block).sum(2), 1024)

    energy = np.stack([squares(*each) for each in experts]).astype(np.float64) * shares[:, None]
    if not (total := energy.sum()):
        return 0, np.zeros(len(TYPES))
    drawn = np.random.default_rng(0).choice(energy.size, _SAMPLE // block, p=energy.ravel() / total)
    x, importance = np.array(
        [
            [a.reshape(-1, block)[at] for a in (experts[expert][0].values(row[None]), experts[expert][1])]
            for expert, row, at in zip(*np.unravel_index(drawn, energy.shape), strict=True)
        ]
    ).swapaxes(0, 1)
    importance = importance / importance.max(1, keepdims=True)
    own = (importance * x * x).sum(1)
    errors = (squared_errors(x, importance, each).sum(1) / own if _fits(block, each) else 1 for each in TYPES)
    return total, np.array(list(map(np.mean, errors)))


def guessed_losses(
    tensors: Mapping[str, Tensor], names: Collection[str], roles: Mapping[str, Role], importances: Importances
) -> dict[str, Losses]:
    """With no text to measure on, a relative error counts as it typically does in a matrix of that role."""
    losses = {}
    for name in track(names, "Trying types", len(names)):
        kind, _, layers = roles[name]
        rows = importances.get(name, np.ones((1, tensors[name].shape[-1]), np.float32))
        experts = list(zip(matrices_of(name, tensors[name], len(rows)), rows, strict=True))
        share = _SHARES.get(kind, 0.18) / (1 if kind in ("head", "table") else layers)
        losses[name] = share * trial(experts, np.ones(1))[1]
    return losses


def sizes_of(shape: tuple[int, ...]) -> Int[np.ndarray, " types"]:
    """The bytes that a tensor takes in a file in each type, or -1 where its rows do not divide."""
    return np.array([padded_bytes(shape, each) if _fits(shape[-1], each) else -1 for each in TYPES])


def padded_bytes(shape: tuple[int, ...], storage: Storage) -> int:
    size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, storage)))
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)


def least_bytes(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(int(min(size for size in sizes_of(shape) if size >= 0)) for shape in shapes.values())


def allocate(
    shapes: Mapping[str, tuple[int, ...]], losses: Mapping[str, Losses], budget: int
) -> dict[str, Storage]:
    """From the smallest types, it takes the step that gains most for each byte, for as long as one fits."""
    sizes = np.array([sizes_of(shape) for shape in shapes.values()], float).reshape(-1, len(TYPES))
    sizes[sizes < 0] = np.inf
    loss = np.where(np.isinf(sizes), np.inf, np.reshape([losses[name] for name in shapes], sizes.shape))
    chosen = sizes.argmin(1, keepdims=True)
    while shapes:
        size, lost = (np.take_along_axis(a, chosen, 1) for a in (sizes, loss))
        fits = sizes - size <= budget - size.sum()
        gains = np.where(fits, lost - loss, 0) / np.where(fits, np.maximum(sizes - size, 1), 1)
        tensor, better = np.unravel_index(gains.argmax(), gains.shape)
        if gains[tensor, better] <= 0:
            break
        chosen[tensor] = better
    return {name: TYPES[index] for name, index in zip(shapes, chosen.ravel(), strict=True)}


def _fits(columns: int, storage: Storage) -> bool:
    return columns % gguf.GGML_QUANT_SIZES[storage][0] == 0
