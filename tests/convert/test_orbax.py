import json
import shutil
import sys
import tarfile
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.convert import orbax_writer, to_gguf, to_orbax
from tests.reference import published
from tests.support import meshes, models


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return meshes.write_divisible(tmp_path_factory.mktemp("orbax") / "model.gguf", experts=4)


@pytest.fixture(scope="module")
def saved(source):
    return to_orbax(source, source.with_name("saved"))


def assert_same(got, expected):
    """The same plan, vocabulary, bits and placement, and so the same results."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.sharding, np.asarray(a).tobytes()) == (b.sharding, np.asarray(b).tobytes())


def write_sample(path):
    """What the checkpoint in orbax-v1.tar.gz was made from. Its values need no random generator."""
    metadata, tensors = models.llama(width=32)
    for n, (name, array) in enumerate(tensors.items()):
        tensors[name] = np.float32((np.arange(array.size) * (2 * n + 3) % 23 - 11) / 64).reshape(array.shape)
    kinds = {"blk.0.ffn_up": "Q4_0", "blk.1.ffn_up": "Q8_0", "blk.0.attn_q": "Q5_1", "output": "BF16"}
    return models.write(
        path, metadata, tensors, {f"{name}.weight": Storage[kind] for name, kind in kinds.items()}
    )


@pytest.mark.parametrize(
    "keywords", [{}, {"mesh": "data=2,tensor=2"}, {"mesh": "tensor=4"}, {"weights": "bf16"}], ids=str
)
def test_a_checkpoint_opens_natively_and_onto_any_mesh(source, saved, keywords):
    assert_same(jaxir.load(saved, **keywords).model, jaxir.load(source, **keywords).model)


def test_orbax_itself_restores_the_pytree(source, saved):
    import orbax.checkpoint as orbax

    tree, model = (
        orbax.PyTreeCheckpointer().restore(saved / "weights"),
        jaxir.load(source, backend="xla").model,
    )
    matrices = {name: [part.fields for part in stack.parts] for name, stack in model.matrices.items()}
    jax.tree.map(np.testing.assert_array_equal, tree, {"arrays": model.arrays, "matrices": matrices})


def test_version_1_still_opens(tmp_path):
    with tarfile.open(Path(__file__).with_name("orbax-v1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    old, new = (jaxir.load(each) for each in (tmp_path / "v1", write_sample(tmp_path / "sample.gguf")))
    np.testing.assert_array_equal(old.logits([1, 2, 3]), new.logits([1, 2, 3]))
    assert jaxir.load_tokenizer(tmp_path / "v1").encode("hi") == [104, 105]
    assert old.can_chat


def test_a_document_that_was_given_travels_with_the_checkpoint(tmp_path):
    document = published.published("pk_llama")
    models.write_document(tmp_path / "model.gguf", document)
    document["head"]["nodes"].append({"op": "add", "in": ["logits", "logits"], "out": "logits"})
    to_orbax(tmp_path / "model.gguf", tmp_path / "a b%20é", ir=document)
    assert_same(
        jaxir.load(tmp_path / "a b%20é").model, jaxir.load(tmp_path / "model.gguf", ir=document).model
    )


def test_the_commands_convert_to_a_type_and_inspect(tiny_file, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    assert "KiB" in run("convert", tiny_file, "-o", tmp_path / "saved", "--to", "orbax", "--type", "q4_0")
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]
    report = json.loads(run("inspect", tmp_path / "saved", "--json"))
    expected = gguf.GGUFReader(to_gguf(tiny_file, tmp_path / "q4.gguf", type="q4_0")).tensors
    assert {t["name"]: t["type"] for t in report["tensors"]} == {t.name: t.tensor_type.name for t in expected}
    assert report["digest"]


def edit_manifest(folder, change):
    manifest = json.loads((folder / "jaxir.json").read_text())
    change(manifest)
    (folder / "jaxir.json").write_text(json.dumps(manifest))


def cut_largest_file(folder):
    largest = max(
        (each for each in folder.rglob("*") if each.is_file()), key=lambda each: each.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:1000])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: edit_manifest(folder, lambda m: m.update(version=2)),
            "version 2, which needs a later",
        ),
        (lambda folder: edit_manifest(folder, lambda m: m.update(tensors=[])), "damaged or incomplete"),
        (
            lambda folder: edit_manifest(folder, lambda m: m["tensors"]["output.weight"].update(type="Q4_0")),
            "does not have the shape and type",
        ),
        (lambda folder: shutil.rmtree(folder / "weights"), "damaged or incomplete"),
        (lambda folder: (folder / "document.json").unlink(), "cannot read the document"),
        (cut_largest_file, "damaged or incomplete"),
    ],
)
def test_a_damaged_checkpoint_says_so(saved, tmp_path, damage, message):
    damage(shutil.copytree(saved, tmp_path / "copy"))
    with pytest.raises(jaxir.JaxirError, match=message):
        jaxir.load(tmp_path / "copy")


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(source, saved, tmp_path, monkeypatch):
    for taken in (saved, source):
        with pytest.raises(jaxir.JaxirError, match="exists already"):
            to_orbax(source, taken)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(orbax_writer, "write_gguf", full_disk)
    with pytest.raises(jaxir.JaxirError, match="No space left"):
        to_orbax(source, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(jaxir.JaxirError, match=r"jaxir\[orbax\]"):
        jaxir.load(saved)
