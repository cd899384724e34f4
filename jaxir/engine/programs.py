"""The engine's compiled programs. Their shapes come from a few buckets, and each donates the pools."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.engine.burst import Burst, Drawn, Limits
from jaxir.engine.context import Private
from jaxir.engine.speculation.proposals import Drafting
from jaxir.engine.steering import Steering
from jaxir.ops.cache import Pool
from jaxir.ops.mesh import constrain
from jaxir.ops.sampling import Logprobs, logprobs
from jaxir.trace import state as states
from jaxir.trace.model import Model
from jaxir.trace.recurrent import initial_recurrent
from jaxir.trace.state import Embedded, Rows, State
from jaxir.trace.step import Hidden, run_head, run_trunk

Pools = dict[str, Pool]


class Batch(NamedTuple):
    """A state without its pools, as the host puts it together for one call."""

    held: Int[Array, " batch"]
    ids: Int[Array, "batch ctx"]
    table: Int[Array, "batch table_width"]
    private: Sequence[Private]
    grammar: Int[Array, "batch grammar_state"]
    embedded: Embedded | None

    def state(self, pools: Pools) -> State:
        recurrent, depths = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *self.private)
        errors = jnp.zeros_like(self.held)
        return State(
            self.held,
            errors,
            self.ids,
            depths,
            self.table,
            pools,
            recurrent,
            self.grammar,
            embedded=self.embedded,
        )


def _placed(model: Model, private: Private) -> Private:
    """Left to itself, XLA would lay it out on a mesh differently for each program, and so compile again."""
    return constrain(private, model.backend.mesh) if model.backend.mesh else private


def _privates(model: Model, state: State) -> list[Private]:
    whole = Private(state.recurrent, state.depths)
    return [
        _placed(model, jax.tree.map(lambda leaf, row=row: leaf[row : row + 1], whole))
        for row in range(len(state.length))
    ]


@partial(jax.jit, donate_argnames="pools")
def prefill(model: Model, pools: Pools, batch: Batch, rows: Rows) -> tuple[Pools, list[Private], Hidden]:
    hidden, state = run_trunk(model, batch.state(pools), rows)
    return state.pools, _privates(model, state), hidden


class Outcome(NamedTuple):
    """What a burst leaves of one model's sequences, besides the pools."""

    held: Int[Array, " batch"]
    private: list[Private]


def _burst(
    models: Sequence[Model],
    pools: Sequence[Pools],
    batches: Sequence[Batch],
    steering: Steering,
    limits: Limits,
    drafting: Drafting | None,
) -> tuple[list[Pools], list[Outcome], Drawn, Int[Array, "batch grammar_state"]]:
    """The target comes first in the lists, then the draft model if there is one."""
    states = [batch.state(own) for batch, own in zip(batches, pools, strict=True)]
    loop, draft = Burst(models[0], steering, limits), (models[1], states[1]) if len(models) > 1 else None
    if drafting is None:
        drawn, states[0] = loop.plain(states[0])
    else:
        drawn, states[0], draft_state = loop.speculative(states[0], drafting, *(draft or (None, None)))
        states[1:] = [draft_state] if draft_state else []
    outcomes = [
        Outcome(state.length, _privates(model, state)) for model, state in zip(models, states, strict=True)
    ]
    return [state.pools for state in states], outcomes, drawn, states[0].grammar


# Beside the kernels, what is left of a decode step is too small to repay waking XLA's own threads.
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_native_burst = jax.jit(_burst, donate_argnames="pools", compiler_options=_ONE_THREAD)
_plain_burst = jax.jit(_burst, donate_argnames="pools")


def burst(models: Sequence[Model], *operands: Any) -> Any:
    return (_native_burst if models[0].backend.name == "cpu" else _plain_burst)(models, *operands)


@jax.jit
def head(model: Model, hidden: Hidden) -> Float[Array, "rows vocab"]:
    return run_head(model, hidden)


@jax.jit
def score(model: Model, hidden: Hidden, targets: Int[Array, " rows"]) -> Logprobs:
    """`chosen` is NaN where any of the row's logits is not finite."""
    logits = run_head(model, hidden)
    scores = logprobs(logits, targets, model.backend)
    return scores._replace(chosen=jnp.where(jnp.isfinite(logits).all(1), scores.chosen, jnp.nan))


@partial(jax.jit, static_argnames="ctx", keep_unused=True)  # which puts the result on the model's mesh
def blank_private(model: Model, ctx: int) -> Private:
    depths = jnp.zeros((1, ctx), jnp.int32) if model.plan.routes_depth else None
    return _placed(model, Private(initial_recurrent(model, 1), depths))


empty_pools = jax.jit(states.empty_pools, static_argnums=(0, 1, 2))


@jax.jit
def read_page(pools: Pools, page: Int[Array, ""]) -> Pools:
    return jax.tree.map(
        lambda array: array[:, page] if array.size else array.sum(1, dtype=array.dtype), pools
    )


@partial(jax.jit, donate_argnames="pools")
def write_page(pools: Pools, page: Int[Array, ""], contents: Pools) -> Pools:
    return jax.tree.map(
        lambda array, new: array.at[:, page].set(new) if array.size else array, pools, contents
    )


@partial(jax.jit, donate_argnames="pools")
def copy_page(pools: Pools, source: Int[Array, ""], target: Int[Array, ""]) -> Pools:
    # Without the barrier, XLA fuses the read into the write, and so copies the whole pool.
    return write_page(pools, target, jax.lax.optimization_barrier(read_page(pools, source)))
