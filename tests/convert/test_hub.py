"""Hub names, and what is fetched for them from a hub on this machine."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

import jaxir
from jaxir import JaxirError, host
from jaxir.convert import to_gguf
from jaxir.convert.hub_files import choose_gguf
from jaxir.convert.hub_names import HubName, parse_hub_name
from jaxir.convert.sources import locate, open_checkpoint
from jaxir.evaluate.batch.job import run_job
from jaxir.evaluate.identity import model_digest
from tests.convert.test_hf_reader import INDEX, WEIGHTS, edit_config
from tests.support import models
from tests.support.adapters import random_adapter
from tests.support.embedders import save_encoder
from tests.support.hub import commit_of, serving
from tests.support.transformers_models import tiny_model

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


@pytest.mark.parametrize("model", ["Big-Model-7B", "Big-Model-7B-MTP", "Big-Model-7B-imatrix", "eagle-7b"])
@pytest.mark.parametrize("tag", [None, "Q8_0"])
def test_what_lies_beside_a_model_is_not_taken_for_it(model, tag):
    beside = [f"{head}-m-Q8_0.gguf" for head in ("mtp", "MTP/mtp", "eagle3", "DFlash", "dspark", "MMPROJ")]
    beside += ["mtp-m-Q4_K_M.gguf", "imatrix.gguf", "m.imatrix.gguf", "imatrix-Q8_0.gguf"]
    beside += [] if "MTP" in model else ["m-mtp-Q8_0.gguf", "MTP/m-Q4_K_M.gguf", "m-EAGLE3-Q8_0.gguf"]
    assert choose_gguf([*beside, f"{model}-Q8_0.gguf"], tag) == [f"{model}-Q8_0.gguf"]
    assert choose_gguf([*beside, f"{model}-Q5_K.gguf"], tag) == ([] if tag else [f"{model}-Q5_K.gguf"])
    assert choose_gguf(beside, "mtp-m-Q8_0.gguf") == ["mtp-m-Q8_0.gguf"]


def test_one_whole_copy_is_chosen():
    halves, thirds = ([f"m-Q8_0-{n + 1:05}-of-{of:05}.gguf" for n in range(of)] for of in (2, 3))
    assert choose_gguf([*halves, "m-Q8_0.gguf", *thirds], "Q8_0") == ["m-Q8_0.gguf"]
    assert choose_gguf(halves + thirds, None) == halves
    assert choose_gguf(halves[1:] + thirds, None) == thirds


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("hf.co/org/name:Q4_K_M", ["Q4_K_M"]),
        ("hf.co/org/name:latest", []),
        ("huggingface.co/org/name", []),
        ("https://huggingface.co/org/name/", []),
        ("https://www.huggingface.co/org/name#usage", []),
        ("https://huggingface.co/org/name/tree/main", []),
        ("https://huggingface.co/org/name/tree/v1.0/Q8_0", [None, "v1.0", "Q8_0"]),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F3", [None, "refs/pr/3"]),
        ("https://hf.co/org/name/resolve/v2/a/m%2B.gguf?download=true", ["m+.gguf", "v2", "a"]),
        ("https://hf.co/org/name/blob/refs/pr/3/model.safetensors", [None, "refs/pr/3"]),
        ("https://hf.co/org/name/blob/main/en/voice.onnx.json", ["voice", None, "en"]),
        ("hf://org/name/m.gguf", ["m.gguf"]),
        ("hf://org/name@v2/m.gguf", ["m.gguf", "v2"]),
        ("org/name@refs/pr/3:Q8_0", ["Q8_0", "refs/pr/3"]),
        ("org/name:Q8_0@step1000", ["Q8_0", "step1000"]),
    ],
)
def test_the_ways_to_name_a_model(text, parts):
    assert parse_hub_name(text) == HubName("org/name", *parts)


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com/org/name",
        "https://hf.co/datasets/org/name",
        "https://hf.co/org/name/discussions/1",
        "https://hf.co/org/name/tree/main/%2E%2E",
        "https://hf.co/org/name/tree/a%2F..%2F..",
        "hf://org/name//etc",
    ],
)
def test_another_address_is_refused(text, hub):
    with pytest.raises(JaxirError, match="is not the address of a model"):
        locate(text)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with serving(tmp_path_factory.mktemp("hub"), monkeypatch) as hub:
        yield hub


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The same weights whole and in shards, which are named as Qwen3.5's are."""
    model, folder = tiny_model("llama"), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder, max_shard_size="60KB")
    for shard in folder.glob("model-*"):
        shard.rename(folder / shard.name.replace("model-", "model.safetensors-"))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace('"model-', '"model.safetensors-'))
    model.save_pretrained(whole := tmp_path_factory.mktemp("whole"))
    shutil.copy(whole / WEIGHTS, folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_names_load_and_a_missing_type_lists_the_others(hub, tmp_path):
    models.write_llama(tmp_path / "name-Q8_0.gguf")
    hub.publish(tmp_path)
    assert jaxir.load("org/name").ctx == jaxir.load("hf.co/org/name:Q8_0").ctx == models.CTX
    with pytest.raises(JaxirError, match=r"no Q2_K file.*name-Q8_0"):
        jaxir.load("org/name:Q2_K")


def test_a_split_model_is_fetched_whole_by_any_of_its_names(hub, tmp_path):
    (tmp_path / "Q8_0").mkdir()
    models.write(tmp_path / "Q8_0" / "m-Q8_0.gguf", *models.llama(), split_max_tensors=12)
    hub.publish(tmp_path)
    part = "m-Q8_0-00002-of-00002.gguf"
    for source in (f"hf.co/org/name/blob/main/Q8_0/{part}", "org/name", "org/name:Q8_0", f"org/name:{part}"):
        assert open_checkpoint(source).tensors.keys() == models.llama()[1].keys()
    assert len(hub.fetched) == 2


def test_a_document_beside_a_file_comes_with_it(hub, tiny, tiny_file, tmp_path):
    document = json.loads(tiny.model.plan.document.text) | {"family_hint": "its own"}
    (tmp_path / "tiny.ir.json").write_text(json.dumps(document))
    shutil.copy(tiny_file, tmp_path)
    hub.publish(tmp_path)
    assert jaxir.load("org/name").model.plan.document.json["family_hint"] == "its own"


def test_shards_are_those_of_the_index(hub, saved, folder):
    expected, shards = open_checkpoint(saved), sorted(path.name for path in folder.glob("*-of-*"))
    (folder / WEIGHTS).rename(folder / "model-00001-of-00001.safetensors")
    hub.publish(folder)
    fetched = open_checkpoint("org/name")
    assert len(shards) > 1
    assert hub.weights_fetched() == shards
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(fetched.tensors[name].values(), tensor.values())


def test_shards_beside_the_whole_file_are_not_fetched(hub, folder):
    hub.publish(folder)
    open_checkpoint("org/name")
    assert hub.weights_fetched() == [WEIGHTS]


def test_each_revision_is_its_own_model_converted_or_offline(hub, folder):
    for revision, context in {"main": 40, "v2": 50, "refs/pr/3": 60}.items():
        hub.publish(edit_config(folder, max_position_embeddings=context), revision)
    contexts = {"": 40, "@v2": 50, f"@{commit_of('v2')}": 50, "@refs/pr/3": 60, ":F16": 40, "@v2:F16": 50}
    for hub.is_down in (False, True):
        for ending, context in contexts.items():
            assert open_checkpoint(f"org/name{ending}").metadata["llama.context_length"] == context
    for absent in ("org/other", "org/name@v3"):
        with pytest.raises(JaxirError, match=f"{absent} is not a file or folder.*404"):
            jaxir.load(absent)


@pytest.fixture
def older(hub, folder):
    """As the first converter left it, which overlooked two of these settings."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    path = host.cache_folder() / "models" / "org--name.F32.gguf"
    to_gguf(edit_config(folder, rope_scaling=yarn), path, type="f32")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [7]}')
    hub.publish(edit_config(folder, rope_scaling=yarn | {"attn_factor": 0.5}))
    return path


def test_an_older_conversion_is_made_again_and_its_session_and_job_go_on(hub, folder, older, tmp_path):
    rows, answers, saved = tmp_path / "rows.jsonl", tmp_path / "answers.jsonl", tmp_path / "session"
    rows.write_text('{"context": [1, 2], "continuation": [3]}\n' * 2)
    load = partial(jaxir.load, precision="exact")
    (session := (before := load(older)).session()).forward([1, 2, 3])
    session.save(saved)
    run_job(lambda: before, rows, answers, {})
    first, _ = answers.read_text().splitlines(keepends=True)
    answers.write_text(first)

    llm = load("org/name:F32")
    assert [path.name for path in older.parent.iterdir()] == [locate("org/name:F32").name] != [older.name]
    assert 7 in llm.model.lexicon.suppressed_ids
    right = load(folder).logits([1, 2, 3, 4])[-1:]
    assert np.abs(before.logits([1, 2, 3, 4])[-1:] - right).max() > 0.1
    models.assert_close(llm.session().load(saved).forward([4]), right)
    assert run_job(lambda: llm, rows, answers, {}).rows == 2
    assert answers.read_text().startswith(first)


def test_a_conversion_without_the_recommended_sampling_gains_it_and_is_the_same_model(hub, folder):
    older = to_gguf(folder, host.cache_folder() / "models" / "org--name.F32.v2.gguf", type="f32")
    digest = model_digest(jaxir.load(older))
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    hub.publish(folder)
    assert model_digest(jaxir.load("org/name:F32")) == digest
    assert open_checkpoint("org/name:F32").metadata["general.sampling.temp"] == 0.5


def test_an_older_conversion_is_made_again_offline_or_else_serves(hub, older):
    hub.is_down = True
    with pytest.warns(jaxir.JaxirWarning, match="is an older jaxir's conversion"):
        assert locate("org/name:F32") == older
    hub.is_down = False
    locate("org/name")
    hub.is_down = True
    assert locate("org/name:F32").exists()
    assert not older.exists()


@pytest.mark.parametrize(
    ("load", "changes", "message"),
    [
        (jaxir.load, {"model_type": "t5"}, "'t5' is not supported"),
        (jaxir.load, {"hidden_act": "relu"}, "hidden_act is 'relu' in org/name/config.json"),
        (jaxir.load, {"quantization_config": {"quant_method": "fp8"}}, "quantised safetensors"),
        (jaxir.load, {"model_type": "whisper"}, "jaxir transcribe"),
        (jaxir.load_embedder, {"model_type": "mpnet"}, "'mpnet', which is not supported"),
        (jaxir.load_embedder, {"architectures": ["LlamaForSequenceClassification"]}, "reranker"),
        (jaxir.load_detector, {}, "not a model that detects objects"),
    ],
)
def test_settings_are_refused_before_any_weights_are_fetched(hub, folder, load, changes, message):
    hub.publish(edit_config(folder, **changes))
    for name in ("org/name", "org/name:Q8_0"):
        with pytest.raises(JaxirError, match=message):
            load(name)
    assert hub.weights_fetched() == []


def test_an_adapter_is_applied_unless_only_its_settings_are_left(hub, folder, tmp_path_factory):
    def weights(source, **options):
        return jaxir.read_weights(jaxir.load(to_gguf(source, scratch / "model.gguf", **options), ctx=2).model)

    model, scratch = jaxir.load(folder, ctx=2).model, tmp_path_factory.mktemp("adapter")
    jaxir.save_adapter(random_adapter(model), model, scratch)
    plain, adapted = weights(folder), weights(folder, adapter=scratch)
    shutil.copy(scratch / "adapter_config.json", folder)
    hub.publish(folder, "merged")
    shutil.copy(scratch / "adapter_model.safetensors", folder)
    hub.publish(folder)
    for name, expected in [("org/name", adapted), ("org/name:Q8_0", adapted), ("org/name@merged", plain)]:
        np.testing.assert_equal(dict(weights(name)), dict(expected))


def test_an_embedder_by_its_address(hub, tmp_path):
    save_encoder(tmp_path / "inner")
    hub.publish(tmp_path, "v2")
    assert jaxir.load_embedder("https://huggingface.co/org/name/tree/v2/inner").dimensions == 32
