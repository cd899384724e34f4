import json

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage

import jaxir
from jaxir.convert import to_gguf
from tests.support import models

IDS = [5, 9, 200, 17]


@pytest.fixture
def source(tmp_path):
    return models.write_llama(tmp_path / "source.gguf", Storage.F32)


@pytest.mark.parametrize("type", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_gguf_py_reads_back_its_own_quantisation(source, tmp_path, type):
    reader, (metadata, tensors) = (
        gguf.GGUFReader(to_gguf(source, tmp_path / "out.gguf", type=type)),
        models.llama(),
    )
    for tensor in reader.tensors:
        original = tensors.pop(tensor.name)
        wanted = (
            "F32"
            if original.ndim == 1
            else "Q8_0"
            if (type, tensor.name) == ("q4_0", "output.weight")
            else type.upper()
        )
        assert tensor.tensor_type.name == wanted
        assert tensor.data.tobytes() == gguf.quantize(original, Storage[wanted]).tobytes()
    assert not tensors
    assert {key: reader.fields[key].contents() for key in metadata} == metadata
    assert "paperkiln.ir" not in reader.fields


def test_rows_that_blocks_do_not_divide_fall_back_to_f16(tmp_path):
    source = models.write_llama(tmp_path / "source.gguf", Storage.F32, width=48)
    types = {
        t.name: t.tensor_type.name for t in gguf.GGUFReader(to_gguf(source, tmp_path / "out.gguf")).tensors
    }
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("F16", "Q8_0")


def test_the_embedded_document_comes_last_with_its_digest(source, tmp_path):
    path = to_gguf(source, tmp_path / "out.gguf", type="f32", embed_ir=True)
    fields = gguf.GGUFReader(path).fields
    assert list(fields)[-3:] == ["paperkiln.ir", "paperkiln.ir_version", "paperkiln.ir_sha256"]
    assert fields["general.architecture"].contents() == "llama"
    np.testing.assert_array_equal(jaxir.load(path).logits(IDS), jaxir.load(source).logits(IDS))


def test_a_document_of_ones_own_is_embedded_under_the_irs_label(source, tmp_path):
    document = json.loads(jaxir.load(source).model.plan.document.text)
    document["head"]["nodes"].append({"op": "relu", "in": ["logits"], "out": "logits"})
    path = to_gguf(source, tmp_path / "out.gguf", type="f32", ir=document)
    assert gguf.GGUFReader(path).fields["general.architecture"].contents() == "paperkiln"
    again = to_gguf(path, tmp_path / "again.gguf", type="f32")
    np.testing.assert_array_equal(jaxir.load(again).logits(IDS), jaxir.load(source).logits(IDS).clip(0))


def test_a_failure_leaves_the_old_file_and_nothing_else(source, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "out.gguf").write_text("old")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", full_disk)
    with pytest.raises(jaxir.JaxirError, match=r"cannot write .*out.gguf: No space left"):
        to_gguf(source, tmp_path / "out.gguf")
    assert {path.name for path in tmp_path.iterdir()} == {"source.gguf", "out.gguf"}
    assert (tmp_path / "out.gguf").read_text() == "old"


def test_bad_requests(source, tmp_path):
    for output, type, message in [
        (source, "q8_0", "is the input"),
        (tmp_path, "f16", "a folder"),
        (tmp_path / "a", "q3", "'q3'"),
    ]:
        with pytest.raises(jaxir.JaxirError, match=message):
            to_gguf(source, output, type=type)
