"""No selection, clamp or choice of experts hides a NaN weight behind finite logits."""

import jax
import numpy as np
import pytest

import jaxir
from tests.convert.test_gemma4_and_gpt_oss import saved
from tests.reference import published
from tests.support import models, rwkv_models

DOCUMENTS = ("pk_flex_expr", "deepseek_v3_4layers", "pk_mor_window")


def source(name, folder):
    if name in DOCUMENTS:
        models.write_document(folder / "model.gguf", published.published(name))
        return folder / "model.gguf"
    if name == "rwkv":
        return rwkv_models.save_rwkv(folder, rwkv_models.as_fla(rwkv_models.tiny_weights()))
    saved(name, folder)
    return folder


@pytest.mark.parametrize("name", models.quick_and_slow([*DOCUMENTS, "gpt-oss", "rwkv"], 1))
def test_a_nan_in_any_tensor_reaches_the_logits(tmp_path, name):
    model = jaxir.load(source(name, tmp_path), backend="xla", precision="exact").model
    run = jax.jit(lambda m: jaxir.forward(m, jaxir.init_state(m, 1, 8), np.arange(8)[None])[0])
    assert np.isfinite(run(model)).all()
    leaves, structure = jax.tree.flatten_with_path(model)
    hidden = []
    for place, (path, leaf) in enumerate(leaves):
        for nan in (np.nan, -np.nan):  # which sort to opposite ends
            damaged = np.array(leaf)
            damaged[(..., 0, 0) if leaf.ndim == 4 else (..., 0)] = nan  # in each layer and expert
            arrays = [damaged if index == place else each for index, (_, each) in enumerate(leaves)]
            if np.isfinite(run(jax.tree.unflatten(structure, arrays))).all():
                hidden.append(jax.tree_util.keystr(path))
    assert not hidden
