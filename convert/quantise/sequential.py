"""Rounds the matrices in the order of their use, each against the rounded ones before it.

Two streams pass through the model, one on the original weights and one on the rounded. A matrix is fitted to
give the first's outputs from the second's inputs, and so takes back some of the error that has built up.
"""

import itertools
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Storage
from jaxtyping import Array, Float, Int

from jaxir.convert.checkpoint import Tensor
from jaxir.convert.quantise.encoding import Blocks
from jaxir.convert.quantise.feedback import round_with_feedback
from jaxir.convert.quantise.matrices import matrices_of
from jaxir.convert.quantise.moments import Moments, Sample, moments_of
from jaxir.convert.quantise.sections import Part, Section, Stream, run_part
from jaxir.convert.quantise.survey import SURVEY, surveyed_moments
from jaxir.convert.quantise.windows import Windows
from jaxir.convert.quantise.workspace import Arrays, Workspace
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan

Rows = tuple[Float[Array, "windows rows width"], Int[Array, "windows rows"]]
"""What a matrix takes or gives, and the expert of each row."""

_ROUNDED = "rounded"


def round_in_order(
    plan: Plan,
    tensors: Mapping[str, Tensor],
    storages: Mapping[str, Storage],
    sections: list[Section],
    windows: Windows,
    work: Workspace,
    surveyed: Container[str],
) -> dict[str, Tensor]:
    """The rounded tensors, which stay in the workspace. Those that are `surveyed` go by its moments alone."""
    first_uses = {
        part.name(key): n for n, (part, _) in reversed(list(enumerate(sections))) for key in part.watched
    }

    last = len(sections) - 1

    def stored(name: str) -> Tensor:
        return Tensor(
            tensors[name].shape, storages[name], lambda: work.array(_ROUNDED, first_uses[name], name)
        )

    def step(number: int, streams: Arrays) -> tuple[Arrays, Arrays]:
        original, rounded = ({n[1:]: x for n, x in streams.items() if n[0] == which} for which in "or")
        current = {**tensors, **{name: stored(name) for name, first in first_uses.items() if first < number}}
        done: dict[str, Blocks] = {}
        for part in sections[number].parts:
            fitted = tuple(key for key in part.watched if part.name(key) not in surveyed)
            if number < last:
                original, wanted = _advance(
                    part, fitted, part.load(plan, tensors), windows, original, rounded
                )
            for key in part.watched:
                if first_uses[name := part.name(key)] < number or name in done:
                    continue
                bands = None
                if key in fitted:
                    inputs = _inputs(part, key, part.load(plan, current), windows, rounded)
                    weights = work.array(SURVEY, number, f"{key}.weights")
                    moments = _moments(weights, inputs, wanted.pop(key), windows.tokens.size)
                    if part.experts(key) == 1:
                        bands = work.array(SURVEY, number, f"{key}.bands")
                else:
                    moments = surveyed_moments(work, sections, name)
                matrices = matrices_of(name, tensors[name], part.experts(key))
                blocks = [
                    round_with_feedback(each, storages[name], next(moments), bands) for each in matrices
                ]
                done[name] = np.reshape(blocks, (*tensors[name].shape[:-1], -1))
                current[name] = replace(stored(name), read=partial(done.__getitem__, name))
            if number < last:
                rounded = _advance(part, (), part.load(plan, current), windows, rounded, {})[0]
        return {f"o{n}": x for n, x in original.items()} | {f"r{n}": x for n, x in rounded.items()}, done

    work.sweep(_ROUNDED, range(len(sections)), step, "Rounding")
    return {name: stored(name) for name in first_uses}


def _moments(
    weights: Float[np.ndarray, " rows"], inputs: Rows, outputs: Rows, tokens: int
) -> Iterator[Moments]:
    """For each expert in turn, over the tokens that reach it in both streams."""
    choices, copies = [np.ravel(choice) for _, choice in (inputs, outputs)], len(weights) // tokens
    for expert in itertools.count():
        taking, giving = (np.flatnonzero(choice == expert) for choice in choices)
        _, taken, given = np.intersect1d(taking // copies, giving // copies, return_indices=True)
        taking, giving = taking[taken], giving[given]
        yield moments_of(weights[giving], Sample(inputs[0], taking), Sample(outputs[0], giving))


@partial(jax.jit, static_argnums=(0, 1))
def _advance(
    part: Part, fitted: tuple[str, ...], model: Model, windows: Windows, stream: Stream, other: Stream
) -> tuple[Stream, dict[str, Rows]]:
    """The stream after the part, and the outputs with which the `other` would come to equal it."""

    def one(operands: tuple[Windows, Stream, Stream]) -> tuple[Stream, dict[str, Rows]]:
        window, stream, other = operands
        after, products = run_part(part, model, window, stream)
        drift = sum(stream[name] - other[name] for name in _residuals(part)) if fitted else 0
        return after, {
            key: ((products[key].y + drift).astype(jnp.bfloat16), products[key].choice) for key in fitted
        }

    return jax.lax.map(one, (windows, stream, other))


def _residuals(part: Part) -> list[str]:
    """The value, if there is one, to which the product that begins the part is added at once."""
    nodes = [step.node for step in part.steps[:2]]
    if [node.op for node in nodes] != ["linear", "add"] or nodes[1].inputs.count(nodes[0].outputs[0]) != 1:
        return []
    return [name for name in nodes[1].inputs if name != nodes[0].outputs[0]]


@partial(jax.jit, static_argnums=(0, 1))
def _inputs(part: Part, key: str, model: Model, windows: Windows, stream: Stream) -> Rows:
    def one(operands: tuple[Windows, Stream]) -> Rows:
        x, _, choice = run_part(part, model, *operands)[1][key]
        assert x is not None
        return x.astype(jnp.bfloat16), choice

    return jax.lax.map(one, (windows, stream))
