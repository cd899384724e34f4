"""Measures how much each product matters to the model's predictions, by one pass forwards and one back.

The gradient starts as noise whose covariance is the Fisher information of the logits. The square of its
product with any small change is then, on average, twice the KL divergence that the change causes.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxir.convert.checkpoint import Tensor
from jaxir.convert.quantise.budget import Losses, trial
from jaxir.convert.quantise.feedback import importance_after_feedback
from jaxir.convert.quantise.matrices import matrices_of
from jaxir.convert.quantise.moments import Moments, Sample, moments_of
from jaxir.convert.quantise.sections import Part, Section, Stream, run_part
from jaxir.convert.quantise.stages import Bands, bands_of
from jaxir.convert.quantise.windows import Windows
from jaxir.convert.quantise.workspace import Arrays, Workspace
from jaxir.errors import JaxirError
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan

SURVEY = "survey"
_INPUTS = "inputs"


class _Seen(NamedTuple):
    x: Float[Array, "rows columns"] | None
    choice: Int[Array, " rows"]
    by_row: Float[Array, " rows"]
    by_output: Float[Array, " outputs"]
    """Both are sums of the squared gradient."""


def survey(
    plan: Plan,
    tensors: Mapping[str, Tensor],
    sections: list[Section],
    windows: Windows,
    work: Workspace,
    with_moments: Container[str],
    with_losses: bool,
) -> None:
    """Leaves, for each section and each key of its matrices, these arrays under `SURVEY`:

    KEY.weights            what each of its rows counts for
    KEY.second, KEY.count  the moments of each expert, if the tensor is in `with_moments`
    KEY.bands              the moments of the gradient, if it is not, and has no experts
    KEY.losses             the KL divergence that each of `budget.TYPES` would cause, if `with_losses`
    """
    last = len(sections) - 1

    def forwards(number: int, stream: Arrays) -> tuple[Arrays, Arrays]:
        part, short = sections[number].whole, {n: _shortened(x) for n, x in stream.items()}
        return {} if number == last else _forwards(part, part.load(plan, tensors), windows, stream), short

    def backwards(number: int, slopes: Arrays) -> tuple[Arrays, Arrays]:
        part, stream = sections[number].whole, work.read(_INPUTS, number)
        wanted = tuple(key for key in part.watched if with_losses or part.name(key) in with_moments)
        banded = tuple(k for k in part.watched if part.name(k) not in with_moments and part.experts(k) == 1)
        model, given = part.load(plan, tensors), None if number == last else slopes
        bands, (slopes, seen) = _backwards(part, wanted, banded, model, windows, stream, given)
        found = {f"{key}.bands": each for key, each in bands.items()}
        for key, (x, choice, by_row, by_output) in seen.items():
            name, choice = part.name(key), np.ravel(choice)
            if not np.isfinite(by_output).all():
                raise JaxirError(
                    f"on the calibration text, the model's gradient at {name} is NaN or infinite"
                )
            found[f"{key}.weights"] = weights = _evened(np.ravel(by_row), choice >= 0)
            if x is None:
                continue
            kept, losses = [], []
            for expert, matrix in enumerate(matrices_of(name, tensors[name], part.experts(key))):
                rows = np.flatnonzero(choice == expert)
                moments = moments_of(weights[rows], Sample(x, rows))
                kept += [moments] * (name in with_moments)
                if with_losses:
                    losses.append((matrix, importance_after_feedback(matrix, moments)))
            if kept:
                found[f"{key}.second"] = np.stack([each.second for each in kept])
                found[f"{key}.count"] = np.array([each.rows for each in kept])
            if losses:
                total, shares = trial(losses, np.sum(by_output, 0))
                found[f"{key}.losses"] = shares * total / (2 * int(windows.lengths.sum()))
        return slopes, found

    if not work.has(SURVEY, 0):
        work.sweep(_INPUTS, range(last + 1), forwards, "Running the text")
        work.sweep(SURVEY, range(last, -1, -1), backwards, "Measuring what matters")
    for number in range(last + 1):
        work.drop(_INPUTS, number)


def surveyed_moments(work: Workspace, sections: list[Section], name: str) -> Iterator[Moments]:
    """Of each expert, over all the uses of a tensor."""
    second, count = (_summed(work, sections, name, what) for what in ("second", "count"))
    return (Moments(jnp.asarray(each), None, int(rows)) for each, rows in zip(second, count, strict=True))


def surveyed_losses(work: Workspace, sections: list[Section], name: str) -> Losses:
    return _summed(work, sections, name, "losses")


def _summed(work: Workspace, sections: list[Section], name: str, what: str) -> np.ndarray:
    uses = [
        (n, key) for n, (part, _) in enumerate(sections) for key in part.watched if part.name(key) == name
    ]
    return reduce(np.add, (work.array(SURVEY, number, f"{key}.{what}") for number, key in uses))


def _evened(by_row: Float[np.ndarray, " rows"], live: np.ndarray) -> Float[np.ndarray, " rows"]:
    """One draw of the noise says little about one row, so each counts half as the mean."""
    mean = by_row[live].sum() / max(live.sum(), 1)
    return ((by_row + mean) / 2).astype(np.float32)


def _shortened(x: Array) -> Array:
    return x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x


@partial(jax.jit, static_argnums=0)
def _forwards(part: Part, model: Model, windows: Windows, stream: Stream) -> Stream:
    return jax.lax.map(lambda each: run_part(part, model, *each)[0], (windows, stream))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _backwards(
    part: Part,
    wanted: tuple[str, ...],
    banded: tuple[str, ...],
    model: Model,
    windows: Windows,
    stream: Stream,
    slopes: Stream | None,
) -> tuple[dict[str, Bands], tuple[Stream, dict[str, _Seen]]]:
    """Without `slopes`, the part is the head. Inputs are given only for the keys that are `wanted`."""
    model = replace(model, backend=replace(model.backend, training=True))

    def floats(stream: Stream) -> Stream:
        return {
            name: x.astype(jnp.float32) for name, x in stream.items() if jnp.issubdtype(x.dtype, jnp.floating)
        }

    def one(bands: dict[str, Bands], operands: tuple[Array, Windows, Stream, Stream | None]) -> tuple:
        key, window, stream, slopes = operands

        def run(inputs: Stream, probes: Stream) -> tuple[Stream, dict]:
            outputs, products = run_part(part, model, window, stream | inputs, probes)
            return floats(outputs), products

        shapes = jax.eval_shape(run, floats(stream), {})[1]
        probes = {name: jnp.zeros(product.y.shape) for name, product in shapes.items()}
        outputs, pull, products = jax.vjp(run, floats(stream), probes, has_aux=True)
        if slopes is None:
            slopes = {"logits": _noise(key, outputs["logits"], model.plan.vocab, window.lengths)}
        slopes, by_products = pull(slopes)
        seen = {}
        for name, (x, _, choice) in products.items():
            squares = jnp.square(live := jnp.where(choice[:, None] >= 0, by_products[name], 0))
            if name in bands:
                bands[name] += bands_of(live)
            by_row, by_output = squares.sum(1), squares.sum(0)
            if x is None:  # an error in a row that is looked up meets the gradient itself
                x, by_row, by_output = by_products[name], jnp.ones(len(choice)), squares.sum()[None]
            seen[name] = _Seen(x.astype(jnp.bfloat16) if name in wanted else None, choice, by_row, by_output)
        return bands, (slopes, seen)

    keys = jax.random.split(jax.random.key(0), len(windows.tokens))
    bands = {key: bands_of(jnp.zeros((1, part.outputs(key)))) for key in banded}
    return jax.lax.scan(one, bands, (keys, windows, stream, slopes))


def _noise(
    key: Array, logits: Float[Array, "span outputs"], vocab: int, length: Int[Array, ""]
) -> Float[Array, "span outputs"]:
    span, outputs = logits.shape
    words = jax.random.bits(key, (span, 1, -(-outputs // 32)))
    signs = (words >> jnp.arange(32, dtype=jnp.uint32)[None, :, None] & 1).reshape(span, -1)[:, :outputs]
    chances = jax.nn.softmax(jnp.where(jnp.arange(outputs)[None] < vocab, logits, -jnp.inf))
    roots = jnp.where(signs == 1, 1.0, -1.0) * jnp.sqrt(chances)
    return jnp.where(jnp.arange(span)[:, None] < length, roots - chances * roots.sum(1, keepdims=True), 0)
