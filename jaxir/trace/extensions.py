"""The rules for the ops that jaxir adds to the IR."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxir.ir import parse_expr
from jaxir.ops.norm import norm
from jaxir.trace import expressions
from jaxir.trace.frame import Frame, Rule, Value
from jaxir.trace.mixtures import mix_experts, route
from jaxir.trace.plan import Step


def slice_columns(frame: Frame, step: Step, x: Value) -> Value:
    return jax.lax.dynamic_slice_in_dim(x, frame.number(step.node["start"]), step.node["size"], 1)


def concat(frame: Frame, step: Step, *inputs: Value) -> Value:
    return jnp.concatenate(inputs, 1)


def previous_hidden(frame: Frame, step: Step, positions: Int[Array, " rows"]) -> Value:
    given = frame.rows.hidden if frame.rows else None
    return jnp.zeros((len(positions), step.writes[0].width), jnp.float32) if given is None else given


def unit_rms(frame: Frame, step: Step, x: Value) -> Value:
    gain = jnp.ones(step.node["group"], jnp.float32)
    return norm(x, gain, None, frame.number(step.node["eps"]), frame.model.backend)


def position(frame: Frame, step: Step, positions: Int[Array, " rows"]) -> Value:
    return (positions // step.node["period"]).astype(jnp.float32)[:, None]


def experts(frame: Frame, step: Step, x: Value, routed: Value) -> Value:
    node = step.node

    def project(rows: Value, part: str, choice: Int[Array, " rows"]) -> Value:
        y = frame.multiply(rows, step, f"{part}.weight", choice)
        bias = frame.optional(step, f"{part}.bias")
        return y if bias is None else y + bias.reshape(-1, y.shape[1])[choice]

    def expert(rows: Value, choice: Int[Array, " rows"]) -> Value:
        up = project(rows, "up", choice)
        if node["gate"]:
            halves = [project(rows, "gate", choice), up]
        else:
            halves = jnp.split(up, 2, 1) if node["gated"] else [up, up]
        gated = expressions.evaluate_rows(parse_expr(node["expr"], 2), halves)
        return project(expressions.keeping_nan(gated, halves), "down", choice)

    chosen, gates = route(frame, step, project(routed, "router", frame.choice))
    if "scales" in step.places:
        gates *= frame.array(step, "scales")[chosen]
    return mix_experts(frame, x, chosen, gates, expert)


RULES: dict[str, Rule] = {
    "slice": slice_columns,
    "position": position,
    "concat": concat,
    "previous_hidden": previous_hidden,
    "unit_rms": unit_rms,
    "experts": experts,
}
