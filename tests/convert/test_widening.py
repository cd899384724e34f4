from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir.convert import to_gguf
from jaxir.convert.checkpoint import Checkpoint, Tensor
from jaxir.convert.gguf_reader import read_gguf
from jaxir.convert.widening import widen_rare_types
from jaxir.errors import JaxirWarning
from jaxir.ops.formats import FORMATS
from tests.support import models

RARE = [storage for storage in gguf.quants._type_traits if storage.name not in FORMATS]


def test_packed_types_are_left_alone():
    checkpoint = Checkpoint(Path("m.gguf"), {}, {"w": Tensor((1, 256), Storage.Q2_K, pytest.fail)})
    assert widen_rare_types(checkpoint) is checkpoint


def test_the_warning_gives_the_memory_before_anything_is_read():
    tensors = {"w": Tensor((4096, 4096), Storage.IQ2_XXS, pytest.fail)}
    with pytest.warns(JaxirWarning, match=r"IQ2_XXS in m.gguf .* 64.0 MiB of memory in place of 4.1 MiB"):
        widen_rare_types(Checkpoint(Path("m.gguf"), {}, tensors))


def test_every_rare_type_loads_bit_for_bit(tmp_path):
    metadata, tensors = models.llama(layers=2, width=256)
    rng, matrices = np.random.default_rng(0), [name for name, array in tensors.items() if array.ndim == 2]
    storages = dict(zip(matrices[: len(RARE)], RARE, strict=True))
    stored = {
        name: rng.integers(
            256, size=gguf.quant_shape_to_byte_shape(tensors[name].shape, kind), dtype=np.uint8
        )
        for name, kind in storages.items()
    }
    path = models.write(tmp_path / "rare.gguf", metadata, tensors | stored, storages)
    with np.errstate(all="ignore"):  # random bits make some scales infinite
        with pytest.warns(JaxirWarning, match="widened to F32"):
            model = jaxir.load(path).model
        expected = {name: gguf.dequantize(data, storages[name]) for name, data in stored.items()}
    loaded = {
        name: model.matrices[stack].matrix(member)
        for stack, spec in model.plan.stacks.items()
        for member, name in enumerate(spec.tensors)
        if name in stored
    }
    assert loaded.keys() == expected.keys()
    for name, values in loaded.items():
        assert np.asarray(values).tobytes() == expected[name].tobytes(), storages[name].name


def test_a_rare_type_converts(tmp_path):
    metadata, tensors = models.llama(layers=1, width=256)
    path = models.write(tmp_path / "rare.gguf", metadata, tensors, {"output.weight": Storage.TQ2_0})
    converted = to_gguf(path, tmp_path / "f32.gguf", type="f32")
    before, after = (read_gguf(each).tensors["output.weight"] for each in (path, converted))
    assert (before.storage, after.storage) == (Storage.TQ2_0, Storage.F32)
    np.testing.assert_array_equal(after.values(), before.values())
