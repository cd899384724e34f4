"""`jaxir models`, on a cache that the hub's own library filled."""

import json
import shutil

import huggingface_hub
import pytest

from jaxir import JaxirError, JaxirWarning
from jaxir.convert import hub_cache
from jaxir.convert.hub_names import HubName
from tests.cli.test_commands import invoke
from tests.support.hub import serving

FILES = {
    "model.safetensors": 1000,
    "config.json": 10,
    "m-Q4_K_M.gguf": 200,
    "m-Q4_K_M.ir.json": 5,
    "m-Q5_K_M.gguf": 300,
    "big/m-Q6_K-00001-of-00002.gguf": 30,
    "big/m-Q6_K-00002-of-00002.gguf": 40,
}
PARTS = {"org/name:Q4_K_M": 205, "org/name:Q5_K_M": 300, "org/name:Q6_K": 70, "org/name:Q8_0": 57}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """org/name with conversions; other/name, a copy of the same commit; and org/name.v2, only converted."""
    for name, size in FILES.items():
        (path := tmp_path / "published" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(size))
    with serving(cache := tmp_path / "cache", monkeypatch) as hub:
        hub.publish(tmp_path / "published")
        for name in FILES:
            huggingface_hub.hf_hub_download("org/name", name)
        shutil.copytree(cache / "models--org--name", cache / "models--other--name", symlinks=True)
        (cache / "models").mkdir()
        hub_cache.conversion(HubName("org/name"), "q8_0").write_bytes(bytes(50))
        hub_cache.conversion(HubName("org/name"), "q8_0", converter=1).write_bytes(bytes(7))
        hub_cache.conversion(HubName("org/name.v2", revision="old"), "f16").write_bytes(bytes(9))
        assert all("/name" in each for each in listed()), "these tests must not reach a real cache"
        yield cache


def listed():
    models = json.loads(invoke("models", "--json").stdout)
    return {each["name"]: each["bytes"] for model in models for each in (model, *model["parts"])}


def stored(cache):
    files = (path for path in cache.glob("models*/**/*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in files if path.parent.name != "refs")


def test_repositories_are_listed_with_their_gguf_models(cache):
    sizes = listed()
    assert {name: size for name, size in sizes.items() if name.startswith("org/name:")} == PARTS
    assert (sizes["org/name"], sizes["other/name"], sizes["org/name.v2"]) == (1585 + 57, 1585, 9)
    lines = invoke("models").stdout.splitlines()
    assert [line.split()[0] for line in lines] == [*sizes, "Total"]


def test_an_empty_cache_lists_nothing(tmp_path, monkeypatch):
    with serving(tmp_path / "absent", monkeypatch):
        assert listed() == {}


@pytest.mark.parametrize(
    ("name", "gone", "size"),
    [
        ("org/name:Q4_K_M", "org/name:Q4_K_M", 205),
        ("org/name:q6_k", "org/name:Q6_K", 70),
        ("hf.co/org/name/blob/main/m-Q5_K_M.gguf", "org/name:Q5_K_M", 300),
        ("name:q8_0", "org/name:Q8_0", 57),
        ("org/name", "org/name", 1585 + 57),
        ("other/name", "other/name", 1585),
        ("org/name.v2@old:F16", "org/name.v2@", 9),
        ("name.v2", "org/name.v2", 9),
    ],
)
def test_only_what_is_named_is_removed(cache, name, gone, size):
    before, on_disk = listed(), stored(cache)
    assert invoke("models", "--remove", name).stdout.startswith(f"Removed {gone}")
    assert stored(cache) == on_disk - size
    repository = gone.partition(":")[0].removesuffix("@")
    assert listed().get(repository, 0) == before[repository] - size
    for other in before.keys() & {"org/name", "other/name", "org/name.v2"} - {repository}:
        assert listed()[other] == before[other]


def test_every_listed_name_can_be_removed(cache):
    while names := listed():
        invoke("models", "--remove", max(names, key=len))
    assert stored(cache) == 0
    assert not list(cache.glob("models--*"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("name", "may mean org/name or other/name"),
        ("org/name:K_M", "may mean org/name:Q4_K_M or org/name:Q5_K_M"),
        *(
            (each, "not among")
            for each in ("", "*", "org", "ame", "org/nam", "org/name:Q2_K", "org/name@old")
        ),
        *((each, "not among") for each in ("org/name.v2:F16", "org/name@old:Q4_K_M", "../published")),
    ],
)
def test_an_unknown_or_ambiguous_name_removes_nothing(cache, name, message):
    before = sorted(cache.parent.rglob("*"))
    with pytest.raises(JaxirError, match=message):
        invoke("models", "--remove", name)
    assert sorted(cache.parent.rglob("*")) == before


def test_contents_that_are_shared_or_lie_elsewhere_stay(cache, tmp_path):
    [snapshot] = cache.glob("models--org--name/snapshots/*")
    (snapshot / "copy-Q2_K.gguf").symlink_to((snapshot / "m-Q5_K_M.gguf").readlink())
    (snapshot / "mine-Q3_K.gguf").symlink_to(mine := tmp_path / "published" / "config.json")
    for name in ("org/name:Q2_K", "org/name:Q3_K"):
        invoke("models", "--remove", name)
    assert (snapshot / "m-Q5_K_M.gguf").stat().st_size == 300
    assert mine.exists()


def test_an_interrupted_download_counts_and_a_damaged_one_is_named(cache):
    (cache / "models--other--name" / "blobs" / "a.incomplete").write_bytes(bytes(15))
    (cache / "models--org--damaged").mkdir()
    with pytest.warns(JaxirWarning, match="org--damaged"):
        assert listed()["other/name"] == 1600
