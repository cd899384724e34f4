"""Recurrences that run as the delta rule's kernel, and their neighbours that must not."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxir
from jaxir import ir
from jaxir.convert.architectures.nodes import linear, node
from jaxir.convert.architectures.recurrences import recurrence, slots
from jaxir.trace.delta_rule import as_delta_rule
from tests.reference import interpreter
from tests.support import models
from tests.support.trees import check_tree

HELD = "u[h,j] = sum(i, s[h,i,j] * k[h,i] / 9)"
DECAY, WRITE = "sigmoid(w[h,i]) * s[h,i,j]", "k[h,i] * v[h,j]"
RECALL = "y[h,j] = sum(i, q[h,i] * s[h,i,j])"
MATCHING = {
    "no erasing": ([], f"{WRITE} + s[h,i,j]", RECALL),
    "as in Mamba-2": ([], "sigmoid(w[h,0]) * s[h,i,j] + k[0,i] * v[h,j]", f"y[h,j] = v[h,j] - {RECALL[9:]}"),
    "one decay for all": ([], f"0.5 * s[h,i,j] + {WRITE}", f"{RECALL} + w[h,0] * v[h,j]"),
    "in another order": ([HELD], f"v[h,j] / (2 + i) * k[h,i-1] - u[h,j] * tanh(k[h,i]) + {DECAY}", RECALL),
    "through lets": (
        [HELD, f"n[h,i,j] = {DECAY} - k[h,i] * u[h,j] + {WRITE}", "r[h,j] = sum(i, q[h,i] * n[h,i,j])"],
        "n[h,i,j]",
        "y[h,j] = tanh(r[h,j]) + v[h,j]",
    ),
}
OTHERS = {
    "decay by column": ([], f"v[h,j] * s[h,i,j] + {WRITE}", RECALL),
    "a write that is no product": ([], f"{DECAY} + tanh({WRITE})", RECALL),
    "two writes": ([], f"{DECAY} + {WRITE} + q[h,i]", RECALL),
    "no write": ([], DECAY, RECALL),
    "a shifted state": ([], f"s[h,i-1,j] + {WRITE}", RECALL),
    "a squared state": ([], f"s[h,i,j] * s[h,i,j] + {WRITE}", RECALL),
    "a divided state": ([], f"k[h,i] / s[h,i,j] + {WRITE}", RECALL),
    "a function of what is held": ([HELD], f"{DECAY} + k[h,i] * tanh(u[h,j])", RECALL),
    "the old state recalled": ([HELD], f"{DECAY} + {WRITE}", "y[h,j] = u[h,j]"),
    "a query by column": ([], f"{DECAY} + {WRITE}", "y[h,j] = sum(i, v[h,j] * s[h,i,j])"),
    "the other axis recalled": ([], f"{DECAY} + {WRITE}", "y[h,i] = sum(j, v[h,j] * s[h,i,j])"),
    "two recalls": ([], f"{DECAY} + {WRITE}", f"{RECALL} + sum(i, k[h,i] * s[h,i,j])"),
    "what is held added": ([HELD], f"{DECAY} + {WRITE}", f"{RECALL} + u[h,j]"),
    "what is held read again": (*MATCHING["through lets"][:2], "y[h,j] = r[h,j] + u[h,j]"),
}


def mixer(let, update, readout, state="m"):
    declared = {"inputs": ["q[h,i]", "k[h,i]", "v[h,j]"], "weights": {"w[h,i]": "blk.{i}.w"}}
    bodies = {"let": let, "update": [f"s[h,i,j] = {update}"], "readout": readout}
    return recurrence("q k v", "y", state=state, index={"h": 2, "i": 4, "j": 4}, **declared, **bodies)


@pytest.mark.parametrize("name", MATCHING | OTHERS)
def test_only_a_delta_rule_is_taken_for_one(name):
    rule = as_delta_rule(ir.parse_recurrence(ir.parse_node(mixer(*(MATCHING | OTHERS)[name]))))
    assert (rule is not None) == (name in MATCHING)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    block = [node("expr", "x", name, expr=f"tanh(x + {n}) - {n / 2}") for n, name in enumerate("qkv")]
    for n, bodies in enumerate(MATCHING.values()):
        block += [mixer(*bodies, state=f"m{n}"), node("add", "x y", "x")]
    document = {
        "ir_version": 1,
        "family_hint": "delta rules",
        "model": {"vocab": 16, "d": 8, "n_layers": 2, "ctx": 64, "dtype": "f32"},
        "embed": {"nodes": [node("embedding", "tokens", "x", weight="token_embd.weight")]},
        "block": {"repeat": 2, "state": slots(block), "nodes": block},
        "head": {"nodes": [linear("x", "output", "logits")]},
    }
    path = tmp_path_factory.mktemp("delta") / "model.gguf"
    return path, document, models.write_document(path, document)


def test_the_kernel_gives_the_logits_and_state_of_the_interpreter(written):
    path, document, weights = written
    ids = np.random.default_rng(0).integers(16, size=12).tolist()
    expected, session = interpreter.run(document, weights, ids), jaxir.load(path, precision="exact").session()
    models.assert_close(session.forward(ids), expected.logits)
    jax.tree.map(models.assert_close, session.recurrent, expected.recurrent)


def test_a_tree_gets_the_bits_of_plain_decoding(written):
    check_tree(jaxir.load(written[0]).model)


@pytest.mark.slow
def test_gradients_are_those_of_the_bodies(written):
    def gradient(backend):
        model = jaxir.load(written[0], backend=backend, precision="exact").model

        def loss(arrays):
            changed = dataclasses.replace(model, arrays=arrays)
            return jaxir.forward(changed, jaxir.init_state(model, 1, 8), np.arange(6)[None])[0].sum()

        return jax.jit(jax.grad(loss))(model.arrays)

    jax.tree.map(models.assert_close, gradient("cpu"), gradient("xla"))
