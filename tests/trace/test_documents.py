"""Whole documents against the NumPy interpreter."""

import itertools

import jax
import numpy as np
import pytest

import jaxir
from tests.reference import documents, interpreter, published
from tests.support import models
from tests.support.models import assert_close

NEAR_TIE = 1e-5  # a routing decision this close may fall either way


def check(tmp_path, document, backend):
    weights = models.write_document(tmp_path / "model.gguf", document)
    llm = jaxir.load(tmp_path / "model.gguf", backend=backend, precision="exact")
    for seed in itertools.count():
        ids = documents.random_ids(document, np.random.default_rng(seed), min(llm.ctx, 60))
        if (expected := interpreter.run(document, weights, ids)).margin > NEAR_TIE:
            break

    session = llm.session()
    assert_close(session.forward(ids), expected.logits)
    assert session.depths == list(expected.depths)
    assert session.recurrent.keys() == expected.recurrent.keys()
    jax.tree.map(assert_close, session.recurrent, expected.recurrent)


@pytest.mark.parametrize("backend", models.quick_and_slow(["cpu", "xla"], 1))
@pytest.mark.parametrize("name", published.NAMES)
def test_published_documents(tmp_path, name, backend):
    check(tmp_path, published.published(name), backend)


@pytest.mark.parametrize("seed", models.quick_and_slow(documents.SEEDS, 2))
def test_random_documents_on_plain_xla(tmp_path, seed):
    check(tmp_path, documents.random_document(seed), "xla")


@pytest.mark.parametrize("kind", documents.DEEP_KINDS)
def test_the_program_does_not_grow_with_depth(tmp_path, kind):
    def operations(layers):
        models.write_document(tmp_path / f"{layers}.gguf", documents.deep(kind, layers))
        model = jaxir.load(tmp_path / f"{layers}.gguf").model
        state, tokens = jaxir.init_state(model, 1, 16), np.zeros((1, 4), np.int32)
        return jax.jit(jaxir.forward).lower(model, state, tokens).as_text().count("stablehlo.")

    assert operations(64) <= 1.02 * operations(8)
