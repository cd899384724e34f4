"""A loaded model's weights: read and replaced by name, and saved."""

import gguf
import jax
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir.convert import to_gguf, to_orbax
from jaxir.convert.blocks import join_fields, split_fields
from jaxir.ops.formats import FORMATS
from tests.support import models

DOWN, NORM = "blk.1.ffn_down.weight", "blk.1.ffn_norm.weight"


def stored(path):
    return {each.name: (each.tensor_type, each.data.tobytes()) for each in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A llama whose stacks mix storage types."""
    keys, tensors = models.llama(width=256)
    rng, names = np.random.default_rng(0), [name for name, array in tensors.items() if array.ndim == 2]
    types = [*list(FORMATS)[::2], "Q8_0", "TQ1_0", "IQ3_S"]
    storages = dict(zip(names, (Storage[name] for name in types), strict=True)) | {DOWN: Storage.Q4_K}
    tensors |= {name: models.random_blocks(rng, to, *tensors[name].shape) for name, to in storages.items()}
    return models.write(tmp_path_factory.mktemp("mixed") / "mixed.gguf", keys, tensors, storages)


@pytest.mark.parametrize("name", FORMATS)
def test_joining_fields_undoes_splitting(name):
    rows = models.random_blocks(np.random.default_rng(0), Storage[name], 600, 256)
    np.testing.assert_array_equal(join_fields(FORMATS[name], split_fields(FORMATS[name], rows)), rows)


@pytest.mark.parametrize("options", [{}, {"backend": "xla"}, {"mesh": "tensor=2"}], ids=str)
def test_weights_are_read_and_saved_as_the_file_has_them(mixed, tmp_path, options):
    model = jaxir.load(mixed, ctx=32, cache_bytes=2**20, **options).model
    weights, tensors = jaxir.read_weights(model), gguf.GGUFReader(mixed).tensors
    assert set(weights) == {each.name for each in tensors}
    for each in tensors:
        np.testing.assert_array_equal(weights[each.name], gguf.dequantize(each.data, each.tensor_type))
    assert stored(to_gguf(model, tmp_path / "saved.gguf")) == stored(mixed)

    changed = jaxir.replace_weights(model, {DOWN: (values := np.ones((256, 512)) * 127), NORM: np.ones(256)})
    saved = stored(to_gguf(changed, tmp_path / "changed.gguf"))
    assert saved == stored(mixed) | {
        DOWN: (Storage.Q8_0, gguf.quantize(values, Storage.Q8_0).tobytes()),
        NORM: (Storage.F32, np.ones(256, np.float32).tobytes()),
    }


def test_replaced_weights_are_those_of_a_file_written_with_them(tiny, tmp_path):
    keys, tensors = models.llama()
    new = {name: models.llama(seed=1)[1][name] for name in (DOWN, NORM, "token_embd.weight")}
    storages = {name: Storage.Q8_0 for name, array in tensors.items() if array.ndim == 2}
    expected = jaxir.load(models.write(tmp_path / "new.gguf", keys, tensors | new, storages)).model
    changed = jaxir.replace_weights(tiny.model, new)
    assert jax.tree.structure(changed) == jax.tree.structure(tiny.model)
    jax.tree.map(np.testing.assert_array_equal, changed, expected)
    exact = jaxir.replace_weights(tiny.model, new, type="f32")
    np.testing.assert_array_equal(jaxir.read_weights(exact)[DOWN], new[DOWN])


def test_a_model_saved_to_orbax_converts_back(tiny, tiny_file, tmp_path):
    with pytest.raises(jaxir.JaxirError, match="it is the input"):
        to_gguf(jaxir.replace_weights(tiny.model, {NORM: np.ones(64)}), tiny_file)
    folder = to_orbax(tiny.model, tmp_path / "orbax")
    assert stored(to_gguf(folder, tmp_path / "back.gguf")) == stored(tiny_file)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ({"blk.1.ffn_dwn.weight": 0}, {}, "no tensor .*ffn_dwn.*ffn_down"),
        ({DOWN: np.zeros((128, 64))}, {}, r"has the shape \[64, 128\], not \[128, 64\]"),
        ({NORM: np.full(64, np.nan)}, {}, "NaN"),
        ({NORM: "text"}, {}, "array of numbers"),
        ([DOWN], {}, "must map"),
        ({}, {"type": "q4_k"}, "'q4_k' cannot be written"),
    ],
)
def test_bad_weights_are_refused(tiny, weights, options, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        jaxir.replace_weights(tiny.model, weights, **options)


def test_a_traced_model_is_refused(tiny):
    assert jaxir.read_weights(tiny.model).get("other") is None
    with pytest.raises(jaxir.JaxirError, match="outside jit"):
        jax.eval_shape(jaxir.read_weights, tiny.model)
