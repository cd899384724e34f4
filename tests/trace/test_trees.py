"""`forward` with parents, and `commit`."""

import numpy as np
import pytest

import jaxir
from tests.reference import documents, interpreter
from tests.support import models
from tests.support.trees import PARENTS, check_tree, commit, path, step

TOKENS = np.random.default_rng(0).integers(256, size=(2, len(PARENTS))).astype(np.int32)


@pytest.mark.parametrize("seed", models.quick_and_slow([1, 4, 5, 0, 2, 3, 6, 7, 8, 9, 10, 16], 2))
def test_each_node_gets_the_bits_of_its_own_path(tmp_path, seed):
    models.write_document(tmp_path / "model.gguf", documents.random_document(seed))
    check_tree(jaxir.load(tmp_path / "model.gguf").model)


def test_on_plain_xla_a_tree_agrees_with_the_interpreter(tmp_path):
    document = documents.deep("alternating windows", 4)
    weights = models.write_document(tmp_path / "model.gguf", document)
    model = jaxir.load(tmp_path / "model.gguf", backend="xla", precision="exact").model
    tokens = TOKENS[:1] % model.plan.vocab
    _, state = step(model, jaxir.init_state(model, 1, 32), tokens)
    logits, _ = step(model, state, tokens, parents=PARENTS)
    for node in range(len(PARENTS)):
        expected = interpreter.run(document, weights, [*tokens[0], *tokens[0, path(node)]]).logits
        models.assert_close(logits[0, node], expected[-1])


def test_a_tree_needs_room_only_for_its_depth_and_a_bad_one_changes_nothing(tiny):
    parents = np.stack([PARENTS, PARENTS])
    parents[1, 3] = 3
    _, state = step(tiny.model, jaxir.init_state(tiny.model, 2, 5), TOKENS, parents=parents)
    assert (state.error.tolist(), state.length.tolist()) == ([0, 16], [0, 0])
    assert commit(tiny.model, state, np.array([8, 8])).length.tolist() == [5, 0]


def test_a_malformed_tree_is_named(tiny):
    state = jaxir.init_state(tiny.model, 2, 8)
    with pytest.raises(jaxir.JaxirError, match="node 1 has the parent 1"):
        jaxir.forward(tiny.model, state, TOKENS[:, :2], parents=[-1, 1])
    with pytest.raises(jaxir.JaxirError, match=r"parents must be .* shape \[2, 2\]"):
        jaxir.forward(tiny.model, state, TOKENS[:, :2], parents=[-1, 0, 1])
    with pytest.raises(jaxir.JaxirError, match="no tree to commit"):
        jaxir.commit(tiny.model, state, [0, 0])
