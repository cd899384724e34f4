import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxir
from jaxir import JaxirError, JaxirWarning
from jaxir.cli import app
from jaxir.convert.gguf_writer import to_gguf
from jaxir.convert.hf_vocabulary import vocabulary_metadata
from jaxir.media.embedding import bert, causal
from jaxir.media.embedding.batches import all_shapes, plan_batches
from jaxir.ops import native
from jaxir.text.framing import framing_of
from tests.support.compilations import compilations
from tests.support.embedders import (
    AWKWARD,
    least_cosine,
    reference_ids,
    reference_vectors,
    save_byte_tokenizer,
    save_encoder,
    save_modules,
    write_json,
)
from tests.support.forks import assert_refused_in_a_fork
from tests.support.transformers_models import tiny_model

SHORT = ["the cat", "Sitting [SEP]", "é"]  # which share one compiled program
LONG = "a b c " * 100
MEAN, LAST = {"pooling_mode_mean_tokens": True}, {"pooling_mode_lasttoken": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("bert")), save_encoder(folder)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


@pytest.fixture(scope="module")
def embedder(saved, tmp_path_factory):
    folder = shutil.copytree(saved[0], tmp_path_factory.mktemp("limited") / "model")
    save_modules(folder, MEAN, "Normalize", max_seq_length=50)
    return jaxir.load_embedder(folder)


def assert_matches(result, model, sequences, *pooling):
    assert result.token_counts == tuple(map(len, sequences))
    assert result.vectors.dtype == np.float32
    assert_allclose(result.vectors, reference_vectors(model, sequences, *pooling), atol=3e-5)


def test_awkward_text_matches_transformers(saved, embedder):
    result = embedder.embed(AWKWARD)
    assert_matches(result, saved[1], reference_ids(saved[0], AWKWARD))
    assert not any(result.truncated)


@pytest.mark.parametrize("kind", ["distilbert", "roberta", "xlm-roberta"])
def test_its_relatives_match_though_saved_with_a_head(tmp_path, kind):
    model = save_encoder(tmp_path, kind, "AutoModelForMaskedLM")
    embedder = jaxir.load_embedder(tmp_path, precision="exact")
    assert embedder.max_tokens == (202 if kind == "distilbert" else 200)
    assert_matches(embedder.embed(SHORT), model, reference_ids(tmp_path, SHORT))
    opening, closing = framing_of(embedder.tokenizer)
    ours = [opening + embedder.tokenizer.encode(text) + closing for text in AWKWARD if "<s>" not in text]
    assert ours == reference_ids(tmp_path, [text for text in AWKWARD if "<s>" not in text])


@pytest.mark.parametrize(
    ("config", "asked", "pooling"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, None, "first"),
        ({"pooling_mode_max_tokens": True}, None, "max"),
        ({"pooling_mode": "lasttoken"}, None, "last"),
        (MEAN, "first", "first"),
    ],
)
def test_pooling_and_normalising_follow_the_folder(saved, folder, config, asked, pooling):
    save_modules(folder, config)
    embedder, ids = jaxir.load_embedder(folder, pooling=asked), reference_ids(folder, SHORT)
    assert_matches(embedder.embed(SHORT), saved[1], ids, pooling, False)
    assert_matches(embedder.embed(SHORT, normalize=True), saved[1], ids, pooling)


def test_a_default_prompt_and_fewer_dimensions(saved, folder):
    save_modules(folder, MEAN)
    settings = {"prompts": {"query": "q: "}, "default_prompt_name": "query", "truncate_dim": 8}
    write_json(folder / "config_sentence_transformers.json", settings)
    theirs = reference_vectors(saved[1], reference_ids(folder, [f"q: {t}" for t in SHORT]), normalize=False)
    assert_allclose(jaxir.load_embedder(folder).embed(SHORT).vectors, theirs[:, :8], atol=3e-5)


def write_gguf(path, folder, model, pooling_type):
    writer, names = gguf.GGUFWriter(path, "bert"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    sizes = {"block_count": 2, "embedding_length": 32, "feed_forward_length": 64, "attention.head_count": 2}
    for key, size in (sizes | {"pooling_type": pooling_type}).items():
        writer.add_uint32(f"bert.{key}", size)
    vocabulary = vocabulary_metadata(folder, None)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(vocabulary["tokenizer.ggml.tokens"])
    writer.add_token_types(vocabulary["tokenizer.ggml.token_type"].tolist())
    for token, add in enumerate(
        (writer.add_unk_token_id, writer.add_bos_token_id, writer.add_sep_token_id), 1
    ):
        add(token)
    for name, weight in model.state_dict().items():
        if not name.startswith("pooler"):
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_file(saved, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", *saved, gguf.PoolingType.CLS)
    assert_matches(jaxir.load_embedder(path).embed(SHORT), saved[1], reference_ids(saved[0], SHORT), "first")
    with pytest.raises(JaxirError, match="reranker"):
        jaxir.load_embedder(write_gguf(tmp_path / "b.gguf", *saved, gguf.PoolingType.RANK))


def test_a_warm_embedder_compiles_nothing_and_a_vector_is_the_same_in_any_batch(embedder):
    embedder.warm()
    texts = ["a b " * int(count) for count in np.random.default_rng(0).integers(0, 25, 30)]
    with compilations() as compiled, ThreadPoolExecutor(3) as threads:
        together = embedder.embed(iter(texts)).vectors
        alone = [result.vectors[0] for result in threads.map(embedder.embed, texts)]
    assert not compiled
    assert_array_equal(together, alone)


@pytest.mark.parametrize("limit", [1, 32, 33, 256, 600])
def test_every_text_is_in_one_batch_of_a_known_shape(limit):
    lengths = [limit, *range(limit, 0, -1)]
    batches = list(plan_batches(lengths))
    assert sorted(index for batch in batches for index in batch.members) == list(range(limit + 1))
    for (size, rows), members in batches:
        assert (size, rows) in all_shapes(limit)
        assert all(lengths[index] <= rows <= max(32, 2 * lengths[index]) for index in members)


def test_a_long_text_is_refused_or_cut_as_transformers_cuts_it(saved, embedder):
    texts = ["a " * 48, LONG]
    with pytest.raises(JaxirError, match=r"text 2 \('a b c .*302 tokens.* takes 50.*truncate=True"):
        embedder.embed(texts)
    result = embedder.embed(texts, truncate=True)
    assert result.truncated == (False, True)
    assert_matches(result, saved[1], reference_ids(saved[0], texts, truncation=True, max_length=50))
    assert_array_equal(embedder.embed(reference_ids(saved[0], texts), truncate=True).vectors, result.vectors)


def test_ids_in_any_form_and_no_texts(saved, embedder):
    ids, expected = reference_ids(saved[0], "the cat"), embedder.embed("the cat").vectors
    for given in (ids, [ids], np.array(ids), np.array([ids]), [np.array(ids)], (tuple(ids),)):
        assert_array_equal(embedder.embed(given).vectors, expected)
    assert embedder.embed([]).vectors.shape == (0, embedder.dimensions)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        pytest.param(None, "a text or a list of texts, not NoneType", id="none"),
        pytest.param(b"a", "not bytes", id="bytes"),
        pytest.param(["a", 1.5], "text 2 must be a string or a list of ids", id="number"),
        pytest.param(["a", np.array(1)], "text 2 must be a string or a list of ids", id="scalar array"),
        pytest.param([["a"]], "each token id in text 1", id="nested"),
        pytest.param([[2, 62]], "from 0 to 61, not 62", id="id"),
        pytest.param([[]], "text 1 has no tokens", id="no ids"),
        pytest.param("a\ud800", "lone surrogate", id="surrogate"),
        pytest.param("a" * 1_000_001, "1,000,001 characters, past the limit of 1,000,000", id="size"),
    ],
)
def test_bad_texts(embedder, texts, message):
    with pytest.raises(JaxirError, match=message):
        embedder.embed(texts, truncate=True)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], r"module \S+Dense"),
        ("modules.json", [{"type": "custom.Transformer"}], "module custom.Transformer"),
        ("modules.json", [{"type": "sentence_transformers.Pooling", "path": ".."}], "outside"),
        ("modules.json", [], "must list a Transformer"),
        ("1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True}, "mean and weightedmean"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("config.json", {"model_type": "mpnet"}, "'mpnet', which is not supported.*roberta"),
        ("config.json", {"model_type": "whisper"}, "jaxir transcribe"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"hidden_size": 64}, "word_embeddings.* has the shape"),
        ("config.json", {"num_hidden_layers": 1}, "never reads: encoder.layer.1"),
        ("config.json", {"num_hidden_layers": 3}, "lacks the tensor 'encoder.layer.2"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused_by_name(folder, name, change, message):
    save_modules(folder, MEAN)
    path = folder / name
    write_json(path, json.loads(path.read_text()) | change if isinstance(change, dict) else change)
    with pytest.raises(JaxirError, match=message):
        jaxir.load_embedder(folder)


@pytest.mark.parametrize(
    ("kind", "head", "message"),
    [
        ("bert", "SequenceClassification", "reranker"),
        ("xlm-roberta", "SequenceClassification", "reranker"),
        ("distilbert", "TokenClassification", "classifier"),
        ("bert", "QuestionAnswering", "never reads: qa_outputs"),
    ],
)
def test_an_encoder_with_the_head_of_a_task_is_no_embedding_model(tmp_path, kind, head, message):
    save_encoder(tmp_path, kind, f"AutoModelFor{head}")
    with pytest.raises(JaxirError, match=message):
        jaxir.load_embedder(tmp_path)


@pytest.mark.parametrize(("kind", "message"), [("CrossEncoder", "reranker"), ("SparseEncoder", "Sparse")])
def test_other_kinds_of_sentence_transformers_model_are_refused(folder, kind, message):
    write_json(folder / "config_sentence_transformers.json", {"model_type": kind})
    with pytest.raises(JaxirError, match=message):
        jaxir.load_embedder(folder)


def test_bad_settings(saved, embedder):
    with pytest.raises(JaxirError, match="pooling must be one of mean, first, last, max"):
        jaxir.load_embedder(saved[0], pooling="sum")
    with pytest.raises(JaxirError, match="truncate must be True or False"):
        embedder.embed("a", truncate="no")
    with pytest.raises(JaxirError, match="jaxir embed"):
        jaxir.load(saved[0])


def save_causal(folder, kind, template, **settings):
    """With no lm_head and no `model.` before its names."""
    model = tiny_model(kind, vocab_size=261, max_position_embeddings=600, head_dim=16, **settings).base_model
    model.save_pretrained(folder)
    save_byte_tokenizer(folder, template)
    return model


def test_a_language_model_pools_the_end_token_from_a_folder_and_from_gguf(tmp_path):
    model = save_causal(tmp_path, "qwen3", "$A <|end|>", tie_word_embeddings=True)
    save_modules(tmp_path, LAST, "Normalize", max_seq_length=300)
    texts = [*SHORT, "", "<|end|>", LONG]
    ids = reference_ids(tmp_path, texts, truncation=True, max_length=300)
    assert {each[-1] for each in ids} == {3}
    embedder = jaxir.load_embedder(tmp_path, precision="exact")
    assert_matches(result := embedder.embed(texts, truncate=True), model, ids, "last")
    assert_array_equal(embedder.embed(texts[1::-1]).vectors, result.vectors[1::-1])
    converted = jaxir.load_embedder(to_gguf(tmp_path, tmp_path / "a.gguf", type="f32"))
    assert least_cosine(converted.embed(SHORT).vectors, result.vectors[:3]) > 0.9999


def test_converting_a_folder_keeps_how_its_vectors_are_made(tmp_path):
    model = save_causal(tmp_path, "qwen3", "$A <|end|>", tie_word_embeddings=True)
    save_modules(tmp_path, MEAN, max_seq_length=300)
    write_json(
        tmp_path / "config_sentence_transformers.json", {"prompts": {"q": "q: "}, "default_prompt_name": "q"}
    )
    embedder = jaxir.load_embedder(to_gguf(tmp_path, tmp_path / "a.gguf", type="f32"), precision="exact")
    assert_matches(
        embedder.embed(SHORT), model, reference_ids(tmp_path, [f"q: {t}" for t in SHORT]), "mean", False
    )
    assert embedder.max_tokens == 300
    save_modules(tmp_path, MEAN, "Dense")
    with pytest.raises(
        JaxirError, match=r"cannot embed text: its folder/modules.json has the module \S+Dense"
    ):
        jaxir.load_embedder(to_gguf(tmp_path, tmp_path / "b.gguf"))


def test_a_language_model_that_was_saved_without_its_own_output_matrix(tmp_path, monkeypatch):
    model = save_causal(tmp_path, "llama", "<s> $A", tie_word_embeddings=False)
    embedder = jaxir.load_embedder(tmp_path, precision="exact", pooling="mean")
    assert_matches(embedder.embed(SHORT), model, reference_ids(tmp_path, SHORT))
    assert not any("output.weight" in s.tensors for s in embedder._network._model.plan.stacks.values())
    monkeypatch.setattr(causal, "free_memory", lambda _: (1000, "this machine"))
    with pytest.raises(JaxirError, match=r"401 tokens takes .* of memory"):
        embedder.embed("x" * 400)


@pytest.mark.parametrize("template", [None, "<s> $A", "$A </s>", "<s> $A </s>", "<|end|> <s> $A <|end|>"])
@pytest.mark.parametrize("stated", [False, True])
def test_the_tokens_around_a_text_are_those_of_transformers(tmp_path, template, stated):
    save_byte_tokenizer(tmp_path, template, add_bos_token=stated, add_eos_token=stated)
    opening, closing = framing_of(tokenizer := jaxir.load_tokenizer(tmp_path))
    assert opening + tokenizer.encode("cat") + closing == reference_ids(tmp_path, "cat")


def test_without_a_tokenizer_json_the_settings_add_the_end_token(tmp_path):
    write_json(tmp_path / "vocab.json", {"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3})
    (tmp_path / "merges.txt").write_text("#version\na b\n")
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>", "add_eos_token": True}
    write_json(tmp_path / "tokenizer_config.json", settings)
    assert [2, *framing_of(jaxir.load_tokenizer(tmp_path)).closing] == reference_ids(tmp_path, "ab") == [2, 3]


def test_plain_xla_agrees_and_lowers_for_accelerators(saved, tiny_file, monkeypatch):
    monkeypatch.setattr(native, "available", lambda: False)
    encoder, decoder = jaxir.load_embedder(saved[0]), jaxir.load_embedder(tiny_file)
    assert_matches(encoder.embed(SHORT), saved[1], reference_ids(saved[0], SHORT))
    batch = np.zeros((2, 512), np.int32), np.zeros(2, np.int32)
    for traced in (
        bert._states.trace(*encoder._network._flat, *batch),
        causal._states.trace(decoder._network._model, *batch),
    ):
        for platform in ("cuda", "tpu"):
            assert "dot_general" in traced.lower(lowering_platforms=(platform,)).as_text()


def run(*arguments, input=None):
    result = CliRunner().invoke(app, ["embed", *map(str, arguments)], input=input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return np.array([json.loads(line) for line in result.stdout.splitlines()], np.float32)


def test_the_command(folder, embedder, tmp_path):
    save_modules(folder, MEAN, "Normalize", max_seq_length=50)
    texts = ["the cat", "", "é\u2028a"]
    expected = embedder.embed(texts).vectors
    (tmp_path / "lines.txt").write_bytes("\r\n".join([*texts, ""]).encode("utf-16"))
    assert_array_equal(run(*texts, "-m", folder), expected)
    assert_array_equal(run("-", "-m", folder, input="\n".join(texts)), expected)
    assert_array_equal(run("--file", tmp_path / "lines.txt", "-m", folder), expected)
    with pytest.warns(JaxirWarning, match="texts 1, 3 were truncated to 50 tokens"):
        assert len(run(LONG, "a", LONG, "-m", folder, "--truncate", "--pooling", "first")) == 3
    for arguments, message in (([], "in one way"), (["a", "-"], "in one way"), (["-"], "is empty")):
        with pytest.raises(JaxirError, match=message):
            run(*arguments, "-m", tmp_path / "absent")


def test_a_forked_child_is_refused(embedder):
    assert_refused_in_a_fork(lambda: embedder.embed("a"), embedder.warm)
