"""Nothing that jaxir writes takes the place of what it reads."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxir
from jaxir import JaxirError
from jaxir.cli import app
from jaxir.cli.evaluate import _check_replaceable
from jaxir.convert import to_gguf, to_orbax
from jaxir.convert.model_files import model_files
from jaxir.files import check_outputs
from tests.support import models


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, tiny_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_file, "m.gguf")
    Path("model").mkdir()
    for name in ("rows.jsonl", "a.png", "a.wav", "s.json", "m.ir.json", "model/config.json", "v.onnx.json"):
        Path(name).write_text('{"prompt": "a", "image": "a.png"}\n')
    Path("v.onnx").write_text("weights")


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "written", "read"),
    [
        *(("batch rows.jsonl -o out --overwrite -m m.gguf", "out", each) for each in ("m.gguf", "m.ir.json")),
        *(
            ("batch rows.jsonl -o out -m m.gguf", f"out.{each}", "rows.jsonl")
            for each in ("retry", "manifest")
        ),
        ("batch rows.jsonl -o out --overwrite -m m.gguf", "out", "a.png"),
        ("batch rows.jsonl -o out --overwrite -m m.gguf --schema s.json", "out", "s.json"),
        ("batch rows.jsonl -o out --overwrite -m model --draft m.gguf", "out", "m.gguf"),
        ("batch rows.jsonl -o out --overwrite -m model --ir s.json", "out", "s.json"),
        ("batch rows.jsonl -o out --overwrite -m m.gguf --mmproj model", "out", "model/config.json"),
        ("speculate rows.jsonl --record out -m m.gguf", "out", "rows.jsonl"),
        ("speculate --replay s.json -o . -m m.gguf", "report.json", "s.json"),
        ("speak Hello -o out.wav -m v.onnx", "out.wav", "v.onnx.json"),
        ("convert m.gguf -o out", "out", "m.ir.json"),
        ("convert m.gguf -o out --ir s.json", "out", "s.json"),
    ],
)
def test_a_command_refuses_to_write_over_an_input(command, written, read, link):
    Path(read).rename(written)
    link(Path(written).absolute(), read)
    before = contents()
    with pytest.raises(JaxirError, match=f"cannot write {written}: it is the input"):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert contents() == before


def test_an_evaluation_replaces_only_results():
    for name in ("m.gguf", "rows.jsonl"):
        with pytest.raises(JaxirError, match="does not hold earlier results"):
            _check_replaceable(Path("absent/..", name))
    for text in ("", json.dumps({"results": {}, "configs": {}})):
        Path("out").write_text(text)
        assert _check_replaceable(Path("out")) is None


def test_standard_input_is_an_input():
    kept = os.dup(0)
    try:
        with Path("a.wav").open() as file:
            os.dup2(file.fileno(), 0)
        with pytest.raises(JaxirError, match="it is the input -"):
            check_outputs([Path("absent/../a.wav")], [Path("-")])
    finally:
        os.dup2(kept, 0)
        os.close(kept)


def test_the_library_spares_every_part_of_a_model():
    models.write(Path("s.gguf"), *models.llama(), split_max_tensors=12)
    first, second = sorted(Path().glob("s-*.gguf"))
    session, before = jaxir.load(first).session(), contents()
    with pytest.raises(JaxirError, match="it is the input"):
        to_gguf(first, second)
    with pytest.raises(JaxirError, match="exists already"):
        to_orbax(first, second)
    with chdir("model"), pytest.raises(JaxirError, match="it is the input"):
        session.fork().save(".." / second)
    assert contents() == before


def test_a_models_files_are_those_that_are_read(monkeypatch):
    own = {
        Path("model", name) for name in ("config.json", "tokenizer.json", "model-00001-of-00002.safetensors")
    }
    for path in (*own, Path("model/results.json"), Path("model/converted.gguf")):
        path.touch()
    assert set(model_files("model", None, print)) == {path.absolute() for path in own}

    monkeypatch.setenv("JAXIR_CACHE", "cache")
    Path("cache/models").mkdir(parents=True)
    (converted := Path("cache/models/org--name.Q8_0.gguf")).touch()
    assert converted in model_files("org/name:Q8_0")
