"""Checks that a model gives a tree's nodes the same bits as plain rows."""

import jax
import numpy as np

import jaxir

PARENTS = np.array([-1, 0, 0, 1, 2, -1, 4, 2, 6, 7], np.int32)
step = jax.jit(jaxir.forward)
commit = jax.jit(jaxir.commit)


def path(node):
    return [*path(PARENTS[node]), node] if node >= 0 else []


def check_tree(model, past=30):
    """Two sequences; after `past` tokens, the first one's tree crosses into a new page."""
    rng, size = np.random.default_rng(0), len(PARENTS)
    state = jaxir.init_state(model, 2, past + 2 * size)

    def draw():
        return rng.integers(model.plan.vocab, size=(2, size), dtype=np.int32)

    def plain(state, tokens, lengths):
        return step(model, state, tokens, lengths=np.array(lengths, np.int32))

    def along(tokens, nodes):
        rows = np.stack([np.resize(row[path(node)], size) for row, node in zip(tokens, nodes, strict=True)])
        return plain(state, rows, [len(path(node)) for node in nodes])

    while (left := past - int(state.length[0])) > 0:
        _, state = plain(state, draw(), [min(left, size), 1])
    assert not state.error.any()
    tokens, counts = draw(), np.array([size, 5], np.int32)
    logits, scored = step(model, state, tokens, lengths=counts, parents=PARENTS)
    assert scored.length.tolist() == state.length.tolist()
    for node in range(size):
        nodes = [node, min(node, 4)]
        expected, _ = along(tokens, nodes)
        for row, each in enumerate(nodes):
            np.testing.assert_array_equal(logits[row, each], expected[row, len(path(each)) - 1])

    following = draw()
    for nodes in ([8, 3], [5, 4]):
        got, _ = plain(commit(model, scored, np.array(nodes, np.int32)), following, [size, size])
        np.testing.assert_array_equal(got, plain(along(tokens, nodes)[1], following, [size, size])[0])
