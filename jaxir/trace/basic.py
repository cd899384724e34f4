"""The rules for the ops that keep no state and choose nothing."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxir.ir import parse_expr
from jaxir.ops.fused import Gated, Normed, fuses
from jaxir.ops.norm import norm
from jaxir.ops.rope import rope as rotate
from jaxir.ops.rowwise import rowwise
from jaxir.trace import expressions
from jaxir.trace.frame import Frame, Rule, Value
from jaxir.trace.plan import Step


@dataclass(frozen=True)
class Product:
    """A deferred `linear`."""

    onto: Callable[[Value | None], tuple[Value, ...]]


@dataclass(frozen=True)
class Silu:
    """A deferred `silu`."""

    x: Value


def _defers(frame: Frame, step: Step) -> bool:
    return step.deferred and fuses(frame.model.backend)


def embedding(frame: Frame, step: Step, tokens: Int[Array, " rows"]) -> Value:
    x = frame.look_up(step, "weight", tokens)
    if frame.state and frame.state.embedded:
        x = frame.state.embedded.over(x, frame.rows)
    if "state_weight" not in step.places:
        return x
    state_ids = tokens - frame.model.plan.vocab
    return jnp.where(state_ids[:, None] >= 0, frame.look_up(step, "state_weight", state_ids), x)


def pos_embedding(frame: Frame, step: Step, x: Value, positions: Int[Array, " rows"]) -> Value:
    return x + frame.look_up(step, "weight", positions)


def linear(frame: Frame, step: Step, x: Value | Normed | Gated) -> tuple[Value, ...] | Product:
    steps = (step, *step.siblings)
    multiply = partial(frame.products, x, steps, "weight", frame.choice)
    if _defers(frame, step):
        return Product(multiply)
    return tuple(_add_bias(frame, each, y) for each, y in zip(steps, multiply(), strict=True))


def add(frame: Frame, step: Step, a: Value | Product, b: Value | Product) -> Value:
    if isinstance(b, Product):
        return b.onto(a.onto(None)[0] if isinstance(a, Product) else a)[0]
    return a.onto(b)[0] if isinstance(a, Product) else a + b


def silu(frame: Frame, step: Step, x: Value) -> Value | Silu:
    return Silu(x) if _defers(frame, step) else jax.nn.silu(x)


def mul(frame: Frame, step: Step, a: Value | Silu, b: Value | Silu) -> Value | Gated:
    if isinstance(a, Silu):
        a, b = b, a
    assert not isinstance(a, Silu)
    return Gated(b.x, a) if isinstance(b, Silu) else a * b


def scale(frame: Frame, step: Step, x: Value) -> Value:
    return _add_bias(frame, step, x * frame.array(step, "weight")[None])


def _add_bias(frame: Frame, step: Step, x: Value) -> Value:
    return x + frame.array(step, "bias")[None] if "bias" in step.places else x


def split(frame: Frame, step: Step, x: Value) -> tuple[Value, ...]:
    parts = jnp.split(x.reshape(len(x), step.node["groups"], -1), np.cumsum(step.node["sizes"])[:-1], -1)
    return tuple(part.reshape(len(x), -1) for part in parts)


def normalise(frame: Frame, step: Step, x: Value) -> Value | Normed:
    name, index = step.places["weight"]
    gains, member = frame.model.arrays[name], frame.number(index)
    if offset := step.node.attributes.get("weight_offset"):
        gains, member = gains[member][None] + frame.number(offset), 0
    eps = frame.number(step.node["eps"])
    if _defers(frame, step) and gains.shape[1] == x.shape[1]:
        return Normed(x, gains, member, jnp.float32(eps))
    return norm(x, gains[member], frame.optional(step, "bias"), eps, frame.model.backend)


def gelu(frame: Frame, step: Step, x: Value) -> Value:
    return jax.nn.gelu(x, approximate=step.node["approx"] == "tanh")


def affine(frame: Frame, step: Step, x: Value) -> Value:
    return x * frame.number(step.node["scale"]) + frame.number(step.node["shift"])


def rms_row(frame: Frame, step: Step, x: Value) -> Value:
    squares = rowwise(lambda row: jnp.square(row).mean(keepdims=True), frame.live, frame.model.backend, x)
    return jnp.sqrt(squares + frame.number(step.node["eps"]))


def expr(frame: Frame, step: Step, *inputs: Value) -> Value:
    return expressions.evaluate_rows(parse_expr(step.node["expr"], len(inputs)), inputs)


def rope(frame: Frame, step: Step, q: Value, k: Value, positions: Int[Array, " rows"]) -> tuple[Value, ...]:
    node = step.node
    heads = [x.reshape(len(x), -1, node["head_dim"]) for x in (q, k)]
    turning = [x[:, :1] for x in heads] if node["rope_heads"] == "first" else heads
    turned = rotate(
        turning[0],
        turning[1],
        positions,
        _frequencies(frame, step),
        frame.number(node["attn_factor"]),
        node["pairing"] == "interleaved",
        frame.model.backend,
    )
    return tuple(
        jnp.concatenate([new, old[:, new.shape[1] :]], 1).reshape(len(q), -1)
        for new, old in zip(turned, heads, strict=True)
    )


def _frequencies(frame: Frame, step: Step) -> Float[Array, "#rows pairs"]:
    node, factors = step.node, step.node["freq_factors"]
    exponents = np.arange(0, node["n_rot"], 2, dtype=np.float32)[None] / np.float32(node["n_rot"])
    frequencies = frame.number(node["freq_scale"]) / jnp.power(frame.number(node["theta"]), exponents)
    if isinstance(factors, tuple):
        return frequencies / np.array([factors], np.float32)
    if isinstance(factors, str):
        return frequencies / frame.array(step, "freq_factors")[None]
    if factors:
        short, long = (frame.array(step, f"freq_factors.{which}")[None] for which in ("short", "long"))
        return frequencies / jnp.where(frame.extent[:, None] > factors["original_ctx"], long, short)
    return frequencies


def _elementwise(function: Callable[..., Value]) -> Rule:
    return lambda frame, step, *inputs: function(*inputs)


RULES: dict[str, Rule] = {
    "embedding": embedding,
    "pos_embedding": pos_embedding,
    "linear": linear,
    "scale": scale,
    "split": split,
    "rmsnorm": normalise,
    "layernorm": normalise,
    "gelu": gelu,
    "silu": silu,
    "sigmoid": _elementwise(jax.nn.sigmoid),
    "relu": _elementwise(expressions.FUNCTIONS["relu"]),
    "add": add,
    "sub": _elementwise(operator.sub),
    "mul": mul,
    "mul_col": _elementwise(operator.mul),
    "affine": affine,
    "rms_row": rms_row,
    "expr": expr,
    "rope": rope,
}
