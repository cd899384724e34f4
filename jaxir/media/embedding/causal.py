"""Runs a language model as far as its output matrix."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.convert.embedding_recipe import Pooling
from jaxir.engine.memory import free_memory
from jaxir.errors import JaxirError
from jaxir.host import describe_bytes
from jaxir.ir import Frozen
from jaxir.media.embedding.embedder import Ids, Lengths
from jaxir.trace.forward import init_state
from jaxir.trace.frame import Frame
from jaxir.trace.model import Model
from jaxir.trace.plan import Plan
from jaxir.trace.state import State, bytes_of, next_rows, page_bytes, whole_pages
from jaxir.trace.step import run_steps, run_trunk

_CHUNK = 256


class CausalNetwork:
    """It keeps no cache: each call has one of its own, as large as its batch."""

    pooling: Pooling = "last"

    def __init__(self, model: Model) -> None:
        plan = model.plan
        self.vocab, self.positions = plan.vocab, plan.ctx
        self.width = plan.head[_output_step(plan)].reads[0].width
        self._model, self._page_bytes = model, page_bytes(plan, model.kv_format)

    def states(self, ids: Ids, lengths: Lengths) -> Float[Array, "batch rows width"]:
        if ids.shape[1] > _CHUNK:
            pages = whole_pages(self._model.plan, min(ids.shape[1], self.positions))
            needed = len(ids) * bytes_of(pages, self._page_bytes) + 4 * ids.size * self.width
            free, where = free_memory(None)
            if needed > free:
                raise JaxirError(
                    f"a text of {lengths.max():,} tokens takes {describe_bytes(needed)} of memory, "
                    f"but {where} has {describe_bytes(free)} free; split it"
                )
        return _states(self._model, ids, lengths)

    def compile(self, ids: Ids, lengths: Lengths) -> None:
        _states.lower(self._model, ids, lengths).compile()


def without_output_matrix(plan: Plan) -> Plan:
    """A plan that loads only the tensors that come before the logits."""
    steps = [*(step for step, _ in plan.steps()), *plan.head[: _output_step(plan)]]
    used = {place.name for step in steps for each in (step, *step.siblings) for place in each.places.values()}
    return replace(plan, stacks=Frozen((name, spec) for name, spec in plan.stacks.items() if name in used))


def _output_step(plan: Plan) -> int:
    """The head's last product that is as wide as the vocabulary."""
    for index, step in reversed(list(enumerate(plan.head))):
        if step.node.op == "linear" and any(kind.width >= plan.vocab for kind in step.outputs.values()):
            return index
    raise JaxirError("the model's head has no output matrix, so there is no state before one to pool")


@jax.jit
def _states(
    model: Model, ids: Int[Array, "batch rows"], lengths: Int[Array, " batch"]
) -> Float[Array, "batch rows width"]:
    """A chunk at a time, which bounds the activations. Chunks past the longest text are not run."""
    plan, (batch, rows) = model.plan, ids.shape
    span, output = min(rows, _CHUNK), plan.head[index := _output_step(plan)]

    def run(chunk: Int[Array, ""], carry: tuple[State, Array]) -> tuple[State, Array]:
        state, states = carry
        tokens = jax.lax.dynamic_slice_in_dim(ids, chunk * span, span, 1)
        following = next_rows(state, tokens, lengths - state.length)  # so their extent is the whole text
        hidden, state = run_trunk(model, state, following)
        values = run_steps(Frame(model, hidden.choice, hidden.extent), plan.head[:index], hidden.values)
        new = values[output.node.inputs[0]].reshape(batch, span, -1)
        return state, jax.lax.dynamic_update_slice_in_dim(states, new, chunk * span, 1)

    blank = jnp.zeros((batch, rows, output.reads[0].width), jnp.float32)
    start = init_state(model, batch, min(rows, plan.ctx)), blank
    if rows == span:
        return run(jnp.int32(0), start)[1]
    return jax.lax.fori_loop(0, -(-lengths.max() // span), run, start)[1]
