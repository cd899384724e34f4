"""Mixture-of-Recursions. `depth_route` becomes a step before every layer and one after it.

All layers have both steps, switched by flags, so that prelude, recursion and coda share one loop.
A token that has left the recursion becomes padding until the step is over.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxir.ir import Document, Frozen, Node
from jaxir.ops.rowwise import rowwise
from jaxir.trace import expressions
from jaxir.trace.frame import Frame, Rule, Value
from jaxir.trace.plan import Step

# The step's input, and each token's depth and gate. The NUL keeps them apart from a document's names.
_CARRIED = ("\0entry", "\0depth", "\0gate")


def sections(document: Document) -> list[tuple[Node, ...]]:
    """The nodes of the embed section and of each application."""
    if not document.block or document.block[0].op != "depth_route":
        return [document.embed, *[document.block] * document.layers]
    route, *block = document.block
    bare = replace(route, tensors=Frozen(), attributes=Frozen({"apply": True}))
    steps = [route.at(i)["step"] for i in range(document.layers)]
    result = [(*document.embed, replace(bare, op="depth_start", inputs=("x",), outputs=_CARRIED))]
    for before, step, after in zip([-1, *steps], steps, [*steps[1:], -1], strict=False):
        opens, closes = step not in (-1, before), step not in (-1, after)
        flags = {"step": step, "routes": opens and step == 0, "opens": opens, "closes": closes}
        attributes = Frozen({**route.attributes, **flags})
        enter = replace(route, attributes=attributes, inputs=("x", *_CARRIED), outputs=_CARRIED)
        leave = replace(enter, op="depth_merge", tensors=Frozen(), outputs=("x",))
        result.append((enter, *block, leave))
    return result


def choose_depth(frame: Frame, step: Step, x: Value) -> tuple[Value, Value]:
    """Each token's depth, from 1, and its gate."""

    def choose(logits: Float[Array, " depths"]) -> tuple[Float[Array, "1"], Float[Array, "1"]]:
        best = logits.argmax(keepdims=True)
        return best.astype(jnp.float32) + 1, jax.nn.softmax(logits)[best]

    return rowwise(choose, frame.live, frame.model.backend, frame.multiply(x, step, "weight"))


def depth_start(frame: Frame, step: Step, x: Value) -> tuple[Value, Value, Value]:
    return x, jnp.zeros_like(x[:, :1]), jnp.zeros_like(x[:, :1])


def depth_route(
    frame: Frame, step: Step, x: Value, entry: Value, depth: Value, gate: Value
) -> tuple[Value, Value, Value]:
    routes, opens, number = (frame.number(step.node[name]) for name in ("routes", "opens", "step"))
    depth, gate = jax.lax.cond(routes, lambda: choose_depth(frame, step, x), lambda: (depth, gate))

    rows, state = frame.rows, frame.state
    positions = jnp.where(rows.positions < 0, state.depths.shape[1], rows.positions)
    new = depth.astype(jnp.int32).reshape(positions.shape)
    frame.state = replace(state, depths=state.depths.at[rows.slot[:, None], positions].set(new, mode="drop"))
    frame.level = number
    frame.choice = jnp.where((rows.positions >= 0) & (new > number), 0, -1).ravel()
    return jnp.where(opens, x, entry), depth, gate


def depth_merge(frame: Frame, step: Step, x: Value, entry: Value, depth: Value, gate: Value) -> Value:
    if step.node["gate"] == "score":
        x = jnp.where(frame.number(step.node["closes"]), entry + gate * (x - entry), x)
    else:
        x = expressions.keeping_nan(x, [gate])
    active, frame.choice = frame.live, jnp.where(frame.rows.positions >= 0, 0, -1).ravel()
    return jnp.where(active[:, None], x, entry)


RULES: dict[str, Rule] = {"depth_start": depth_start, "depth_route": depth_route, "depth_merge": depth_merge}
