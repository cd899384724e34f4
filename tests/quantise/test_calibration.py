import itertools
import json

import gguf
import jax
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Storage
from scipy.special import log_softmax

import jaxir
from jaxir import JaxirError
from jaxir.convert import to_gguf
from jaxir.convert.quantise import budget
from jaxir.convert.quantise.sections import run_part, sections_of
from jaxir.convert.quantise.windows import Windows, read_windows
from jaxir.convert.quantise.workspace import Workspace
from jaxir.convert.sources import open_model
from tests.reference import documents, interpreter
from tests.support import models
from tests.support.models import assert_close

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sees",
    "hears",
    "follows",
    "near",
    "under",
    "old",
    "young",
    "red",
    "and",
    "then",
]


def text(seed, words):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


TEXT, HELD_OUT = text(0, 400), list(text(1, 60).encode())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return models.write_llama(tmp_path_factory.mktemp("source") / "source.gguf", Storage.F32)


@pytest.fixture(scope="module")
def calibrated(source):
    return to_gguf(source, source.with_name("calibrated.gguf"), type="q4_0", calibrate=[TEXT])


def divergence(original, path, ids=HELD_OUT):
    """By the reference interpreter, on what gguf-py reads."""
    document = json.loads(open_model(original)[1].document.text)

    def predictions(path):
        weights = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
        return log_softmax(interpreter.run(document, weights, ids).logits, 1)

    p, q = predictions(original), predictions(path)
    return (np.exp(p) * (p - q)).sum(1).mean()


def test_calibration_lowers_the_divergence_at_the_same_size(source, calibrated, tmp_path):
    plain = to_gguf(source, tmp_path / "plain.gguf", type="q4_0")
    assert calibrated.stat().st_size <= plain.stat().st_size
    assert divergence(source, calibrated) < 0.5 * divergence(source, plain)
    assert {path.name for path in source.parent.iterdir()} == {"source.gguf", "calibrated.gguf"}


def killed(monkeypatch, after, *arguments, **keywords):
    """Stops it before it writes another file."""
    write, count = Workspace._write, itertools.count()

    def dying(*operands):
        if next(count) == after:
            raise KeyboardInterrupt
        write(*operands)

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "_write", dying)
        with pytest.raises(KeyboardInterrupt):
            to_gguf(*arguments, **keywords)


def test_it_resumes_to_the_same_bytes(source, calibrated, tmp_path, monkeypatch):
    """Three passes write two files for each of four sections, and each run here finishes one section."""
    for _ in range(11):
        killed(monkeypatch, 3, source, tmp_path / "a.gguf", type="q4_0", calibrate=[TEXT])
    assert not (tmp_path / "a.gguf").exists()
    with monkeypatch.context() as patch:
        patch.setattr("jaxir.convert.quantise.survey._backwards", None)
        path = to_gguf(source, tmp_path / "a.gguf", type="q4_0", calibrate=[TEXT])
    assert path.read_bytes() == calibrated.read_bytes()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("changed", ["text", "weights"])
def test_work_on_other_inputs_is_discarded(source, calibrated, tmp_path, monkeypatch, changed):
    other = models.write_llama(tmp_path / "other.gguf", Storage.F32, seed=int(changed == "weights"))
    rows = [TEXT.upper() if changed == "text" else TEXT]
    killed(monkeypatch, 21, other, tmp_path / "a.gguf", type="q4_0", calibrate=rows)
    assert (
        to_gguf(source, tmp_path / "a.gguf", type="q4_0", calibrate=[TEXT]).read_bytes()
        == calibrated.read_bytes()
    )


def test_a_folder_of_the_users_is_left_alone(source, tmp_path):
    (folder := tmp_path / "a.gguf.calibration").mkdir()
    (folder / "mine.safetensors").write_text("mine")
    with pytest.raises(JaxirError, match="is in the way"):
        to_gguf(source, tmp_path / "a.gguf", type="q4_0", calibrate=[TEXT])
    assert (folder / "mine.safetensors").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("calibrate", [[TEXT], None])
def test_a_size_is_met_and_used(source, calibrated, tmp_path, calibrate):
    size = calibrated.stat().st_size + 8000
    path = to_gguf(source, tmp_path / "a.gguf", size=f"{size / 1000}kB", calibrate=calibrate)
    assert size - 2000 < path.stat().st_size <= size
    smaller = calibrated if calibrate else to_gguf(source, tmp_path / "b.gguf", type="q4_0")
    assert divergence(source, path) < 0.7 * divergence(source, smaller)


def test_bits_go_where_they_gain_most():
    shapes = dict.fromkeys("ab", (8, 256)) | {"c": (64, 32)}
    losses = 4.0 ** -(budget.sizes_of((8, 256)) / 256)
    types = budget.allocate(shapes, {"a": 1e3 * losses, "b": losses, "c": 0 * losses}, 2048 * (4.5 + 9) // 8)
    assert [each.name for each in types.values()] == ["Q6_K", "IQ2_XS", "IQ4_NL"]


def test_bad_requests(source, tmp_path):
    files = {
        "empty.txt": b"",
        "blank.txt": " \r\n".encode("utf-16"),
        "none.jsonl": b"\n",
        "bad.jsonl": b'""\n{',
    }
    for name, content in (files | {"other.jsonl": b'{"prompt": "a"}', "binary": b"GGUF\3\0\0\0"}).items():
        (tmp_path / name).write_bytes(content)
    calibrations = {
        **dict.fromkeys(("empty.txt", "blank.txt", "none.jsonl"), "is empty"),
        "bad.jsonl": "row 2: it is not JSON",
        "other.jsonl": "row 1: it needs text or messages",
        "binary": "is not text",
        "absent": "cannot read",
        "out.gguf": "cannot read",
    }
    for keywords, message in [
        *(
            ({"type": "q4_0", "calibrate": tmp_path / name}, message)
            for name, message in calibrations.items()
        ),
        (
            {"size": "10kB"},
            r"10,000 bytes cannot be met: this model's smallest file has \d+.*multiple of 256",
        ),
        ({"size": "big"}, "size must be bytes, or text such as 2.5GB"),
        ({"size": "1MB", "type": "q4_0"}, "type or size, not both"),
        ({"type": "q4_0", "calibrate": [TEXT], "imatrix": "a"}, "calibrate or imatrix, not both"),
        ({"calibrate": [TEXT]}, "need a type"),
        ({"type": "f16", "calibrate": [TEXT]}, "f16 quantises none of"),
        ({"type": "q4_0", "calibrate": [TEXT], "calibration_tokens": 0}, "calibration_tokens must be"),
    ]:
        with pytest.raises(JaxirError, match=message):
            to_gguf(source, tmp_path / "out.gguf", **keywords)
    assert not list(tmp_path.glob("out*"))
    with pytest.raises(JaxirError, match="it is the input"):
        to_gguf(source, tmp_path / "empty.txt", type="q4_0", calibrate=tmp_path / "empty.txt")


def test_rows_of_messages_go_through_the_template_and_text_stays_text(tiny, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "é"}]}, {"text": "<|im_end|>"}]
    (tmp_path / "a.JSONL").write_text("\n\n".join(map(json.dumps, rows)), "utf-8-sig", newline="\r\n")
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1), "utf-16")
    expected = [models.START, *"user\né".encode(), models.TURN_END, *b"\n<|im_end|>"]
    for given in (tmp_path / "a.JSONL", tmp_path / "a.json", [rows[0]["messages"], rows[1]["text"]]):
        tokens, lengths = read_windows(given, tiny.model.lexicon, 64, 1000)
        assert tokens[0, : lengths.item()].tolist() == expected


def test_a_long_text_is_sampled_throughout(tiny):
    tokens, lengths = read_windows(["".join(each * 8 for each in "abcdefgh")], tiny.model.lexicon, 8, 32)
    assert (bytes(tokens[:, 0].tolist()), lengths.tolist()) == (b"aceg", [8] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", documents.SEEDS[:12])
def test_parts_run_in_turn_give_the_models_logits(tmp_path, seed):
    weights = models.write_document(tmp_path / "a.gguf", document := documents.random_document(seed))
    checkpoint, plan = open_model(tmp_path / "a.gguf")
    if plan.shares_state:
        pytest.skip("calibration gives each node its own state")
    for draw in itertools.count():
        ids = documents.random_ids(document, np.random.default_rng(draw), 12)
        if (expected := interpreter.run(document, weights, ids)).margin > 1e-4:
            break
    window, stream = Windows(np.int32([*ids, 0]), np.int32(len(ids))), {}
    run = jax.jit(lambda part, *operands: run_part(part, *operands)[0], static_argnums=0)
    for _, parts in sections_of(
        plan, {name for name in weights if "router" not in name and "route" not in name}
    ):
        for part in parts:
            stream = run(part, part.load(plan, checkpoint.tensors), window, stream)
    assert_close(stream["logits"][:-1, : plan.vocab], expected.logits, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", documents.DEEP_KINDS)
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_any_document_calibrates(tmp_path, monkeypatch, kind, backend):
    models.write_document(source := tmp_path / "a.gguf", document := documents.deep(kind, 4))
    ids = np.random.default_rng(0).integers(document["model"]["vocab"], size=(17, 64), dtype=np.int32)
    windows = Windows(ids[1:], np.full(16, 64, np.int32))
    monkeypatch.setattr("jaxir.convert.quantise.recipe.read_windows", lambda *_: windows)
    monkeypatch.setattr("jaxir.ops.native.available", lambda: backend == "cpu")
    plain, fitted = (
        to_gguf(source, tmp_path / f"{n}.gguf", type="iq4_nl", calibrate=each)
        for n, each in enumerate([None, [""]])
    )
    assert divergence(source, fitted, ids[0].tolist()) < divergence(source, plain, ids[0].tolist())
    assert np.isfinite(jaxir.load(fitted).logits(ids[0].tolist())).all()


@pytest.mark.slow
def test_an_expert_that_no_token_reached_is_rounded_plainly(tmp_path):
    metadata, tensors = models.llama(layers=1)
    metadata |= {"llama.expert_count": np.uint32(4), "llama.expert_used_count": np.uint32(1)}
    tensors["blk.0.ffn_gate_inp.weight"] = np.zeros((4, 64), np.float32)  # so that all choose the first
    for part in ("gate", "up", "down"):
        tensors[f"blk.0.ffn_{part}_exps.weight"] = np.stack([tensors.pop(f"blk.0.ffn_{part}.weight")] * 4)
    source = models.write(tmp_path / "a.gguf", metadata, tensors)
    path = to_gguf(source, tmp_path / "b.gguf", type="q4_0", calibrate=[TEXT])
    blocks = open_model(path)[0].tensors[name := "blk.0.ffn_up_exps.weight"].read()
    assert (blocks == gguf.quantize(tensors[name], Storage.Q4_0)).all((1, 2)).tolist() == [
        False,
        True,
        True,
        True,
    ]
