"""The rules for mixtures of experts, and for attention residuals with the lists that they read."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxir.ops.mixtures import Routing, attend_over_depth, choose_experts
from jaxir.ops.rowwise import rowwise
from jaxir.trace.frame import Bank, Frame, Rule, Value
from jaxir.trace.plan import Kind, Step


def moe_ffn(frame: Frame, step: Step, x: Value) -> Value:
    chosen, gates = route(frame, step, frame.multiply(x, step, "router"))

    def expert(rows: Value, choice: Int[Array, " rows"]) -> Value:
        gate, up = (frame.multiply(rows, step, f"experts.{role}", choice) for role in ("gate", "up"))
        return frame.multiply(jax.nn.silu(gate) * up, step, "experts.down", choice)

    return mix_experts(frame, x, chosen, gates, expert)


def route(
    frame: Frame, step: Step, logits: Value
) -> tuple[Int[Array, "rows top_k"], Float[Array, "rows top_k"]]:
    """Each row's experts and their gates."""
    node = step.node
    groups = (node["groups"]["n"], node["groups"]["top"]) if node["groups"] else ()
    routing = Routing(node["top_k"], node["scoring"] == "sigmoid", node["gate_norm"] == "renorm", *groups)
    choose = partial(choose_experts, bias=frame.optional(step, "selection_bias"), routing=routing)
    return rowwise(choose, frame.live, frame.model.backend, logits)


def mix_experts(
    frame: Frame,
    x: Value,
    chosen: Int[Array, "rows top_k"],
    gates: Float[Array, "rows top_k"],
    expert: Callable[[Value, Int[Array, " rows"]], Value],
) -> Value:
    """Give a copy of each row to each expert that it chose, and sum what they make of it by the gates."""
    choice = jnp.where(frame.live[:, None], chosen, -1).ravel()
    outputs = expert(jnp.repeat(x, chosen.shape[1], 0), choice).reshape(*gates.shape, -1)
    return rowwise(lambda g, y: (g[:, None] * y).sum(0), frame.live, frame.model.backend, gates, outputs)


def empty_bank(rows: int, kind: Kind) -> Bank:
    return Bank(jnp.zeros((rows, kind.entries, kind.width), jnp.float32), jnp.zeros(rows, jnp.int32))


def make_list(frame: Frame, step: Step, *inputs: Value) -> tuple[Bank]:
    entries, filled = empty_bank(len(inputs[0]), step.writes[0])
    return (Bank(entries.at[:, : len(inputs)].set(jnp.stack(inputs, 1)), filled + len(inputs)),)


def append(frame: Frame, step: Step, bank: Bank, x: Value) -> tuple[Bank]:
    return (Bank(jax.lax.dynamic_update_index_in_dim(bank.entries, x, bank.filled[0], 1), bank.filled + 1),)


def depth_attend(frame: Frame, step: Step, bank: Bank, *more: Value) -> Value:
    if "weight" not in step.places:
        return bank.entries[:, 0]
    query, eps = frame.array(step, "weight"), frame.number(step.node["eps"])

    def mix(entries: Float[Array, "capacity width"], filled: Int[Array, ""], *rest: Array) -> Array:
        index = jnp.arange(len(entries) + len(rest))
        sources = jnp.concatenate([entries, *(row[None] for row in rest)])
        present = (index < filled) | (index >= len(entries))
        return attend_over_depth(jnp.where(present[:, None], sources, 1), present, query, eps)

    return rowwise(mix, frame.live, frame.model.backend, *bank, *more)


RULES: dict[str, Rule] = {
    "moe_ffn": moe_ffn,
    "list": make_list,
    "append": append,
    "depth_attend": depth_attend,
}
