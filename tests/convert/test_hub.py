"""Hub names, against a stand-in for the hub's library."""

from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

import jaxir
from jaxir.convert.hub import choose_gguf
from jaxir.convert.sources import open_checkpoint
from tests.support import models

FILES = [
    "README.md",
    "m-IQ4_0.gguf",
    "m-BF16.gguf",
    "m-f16.gguf",
    "m.Q4_K_M.gguf",
    "mmproj-Q8_0.gguf",
    "big/m-Q8_0-00002-of-00002.gguf",
    "big/m-Q8_0-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, [4]),
        ("q4_k_m", [4]),
        ("F16", [3]),
        ("Q8_0", [7, 6]),
        ("m-BF16.gguf", [2]),
        ("m-Q8_0-00002-of-00002.gguf", [7, 6]),
        ("Q8_0-00002-of-00002", [7, 6]),
        ("Q4_0", []),
        ("Q4_K", []),
    ],
)
def test_a_tag_chooses_a_file(tag, chosen):
    assert choose_gguf(FILES, tag) == [FILES[index] for index in chosen]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A repository `org/name` with one GGUF file, already in the hub's cache."""
    folder = tmp_path / "models--org--name" / "snapshots" / "abc"
    folder.mkdir(parents=True)
    models.write_llama(folder / "name-Q8_0.gguf")
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text("abc")
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename="name-Q8_0.gguf")])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda _: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: folder / name)


def test_names_load_and_a_missing_type_lists_the_others(snapshot):
    assert jaxir.load("org/name").ctx == jaxir.load("org/name:Q8_0").ctx == models.CTX
    with pytest.raises(jaxir.JaxirError, match=r"no Q2_K file.*name-Q8_0"):
        jaxir.load("org/name:Q2_K")


def test_a_split_model_is_fetched_whole_by_any_of_its_names(tmp_path, monkeypatch):
    """The hub's cache keeps each file under a hash, behind a link."""
    for name in ("blobs", "snapshot/Q8_0"):
        (tmp_path / name).mkdir(parents=True)
    models.write(tmp_path / "blobs" / "m-Q8_0.gguf", *models.llama(), split_max_tensors=12)
    parts = {f"Q8_0/{path.name}": path for path in (tmp_path / "blobs").iterdir()}
    blobs = {name: path.rename(path.with_name(str(n))) for n, (name, path) in enumerate(parts.items())}

    def fetch(_, name):
        (tmp_path / "snapshot" / name).symlink_to(blobs[name])
        return tmp_path / "snapshot" / name

    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in blobs])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda _: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    for source in ("org/name", "org/name:Q8_0", "org/name:m-Q8_0-00002-of-00002.gguf"):
        assert open_checkpoint(source).tensors.keys() == models.llama()[1].keys()
        for name in blobs:
            (tmp_path / "snapshot" / name).unlink()


def test_offline_only_what_was_downloaded_loads(snapshot, monkeypatch):
    def offline(_):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    assert jaxir.load("org/name").ctx == models.CTX
    with pytest.raises(jaxir.JaxirError, match=r"org/other is not a file or folder.*no route"):
        jaxir.load("org/other")
