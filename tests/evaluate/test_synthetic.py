import json
import math
import statistics
import weakref
from collections import Counter

import gguf
import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.convert.noise import Noise
from jaxir.convert.packing import pack_stack
from jaxir.engine import memory
from jaxir.evaluate import speed, synthetic
from jaxir.ops.backend import XLA
from jaxir.ops.formats import FORMATS
from tests.support import meshes

SMALL = synthetic.Shape("llama", 2, width=64, inner=128, heads=4, kv_heads=2, head_dim=16, vocab=96, ctx=64)
MATRIX_VALUES = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64) + 96 * 64  # without the embedding
GAIN_BYTES = 5 * 64 * 4


def bench(*arguments):
    arguments = ["bench", "--synthetic", "-p", "8", "-n", "4", "-r", "1", *arguments]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(synthetic, "LLAMA_8B", SMALL)
    monkeypatch.setattr(speed, "PROBE_BYTES", 2**20)


@pytest.mark.parametrize(
    ("name", "billions", "tensors"),
    [("llama-8b", 8.03, 291), ("qwen3-30b-a3b", 30.53, 579), ("qwen3.5-9b", 8.95, 427)],
)
def test_the_shapes_have_the_parameters_of_the_published_files(name, billions, tensors):
    shapes = synthetic.checkpoint(synthetic.SHAPES[name]).shapes.values()
    assert (round(sum(map(math.prod, shapes)) / 1e9, 2), len(shapes)) == (billions, tensors)


def test_q4_k_m_is_the_mix_of_the_published_file():
    """As llama.cpp prints it for Unsloth's Qwen3-30B-A3B-Q4_K_M.gguf."""
    tensors = synthetic.checkpoint(synthetic.QWEN3_30B_A3B, "q4_k_m").tensors.values()
    assert Counter(each.storage.name for each in tensors) == {"F32": 241, "Q4_K": 289, "Q6_K": 49}
    assert round(sum(each.nbytes for each in tensors) / 2**30, 2) == 17.28


def test_a_model_can_be_had_as_shapes_alone():
    model = synthetic.abstract_model(synthetic.LLAMA_8B, "Q4_K_M", XLA)
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))
    parts = model.matrices["blk.{i}.ffn_down.weight"].parts
    assert {part.format.name: len(part.fields["low"]) for part in parts} == {"Q6_K": 16, "Q4_K": 16}


@pytest.mark.parametrize(
    "name", [name if name == "Q4_K" else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS]
)
def test_a_random_matrix_is_ordinary_and_the_same_in_every_layout(name):
    tensors = [Noise((40, 512), gguf.GGMLQuantizationType[name], None, seed) for seed in (1, 2)]

    def values(**keywords):
        stack = pack_stack(tensors, (1, 40, 512), **keywords)
        return np.asarray(jax.jit(jax.vmap(stack.matrix))(np.arange(2)))

    planar = values(tiled=False)
    assert 0.7 < planar.std() * 512**0.5 < 1.4
    assert abs(planar.mean()) < 0.03 * planar.std()
    assert np.abs(np.corrcoef(planar.reshape(80, -1)) - np.eye(80)).max() < 0.4
    np.testing.assert_array_equal(values(tiled=True), planar)
    if FORMATS[name].low_bits:
        np.testing.assert_array_equal(values(tiled=True, widen=True), planar.astype(jax.numpy.bfloat16))


@pytest.mark.usefixtures("small")
def test_bench_reports_decode_as_a_share_of_bandwidth():
    report = json.loads(bench("--json", "--bandwidth", "2"))
    assert report["bytes_per_step"] == MATRIX_VALUES * 34 // 32 + GAIN_BYTES
    assert report["bandwidth_share"] == pytest.approx(
        statistics.median(report["decode"]) * report["bytes_per_step"] / 2e9
    )
    assert "GB/s" in bench()
    assert speed.device_bandwidth(jax.devices()[0], 2**20) > 0
    with pytest.raises(jaxir.JaxirError, match="leave out --model"):
        bench("-m", "model.gguf")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--type", "Q4"], "one of F32, .*Q4_K_M, not 'Q4'"),
        (["--compare", "--weights", "bf16"], "leave out --backend"),
    ],
)
def test_bench_refuses_what_it_cannot_time(arguments, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        bench(*arguments)


@pytest.mark.slow
@pytest.mark.usefixtures("small")
def test_bench_compares_three_settings_with_one_model_in_memory_at_a_time(monkeypatch):
    loaded, rate = weakref.WeakSet(), speed.prefill_rate

    def alone(llm, tokens):
        loaded.add(llm._engine)
        assert len(loaded) == 1
        return rate(llm, tokens)

    monkeypatch.setattr(speed, "prefill_rate", alone)
    report = json.loads(bench("--json", "--compare", "--type", "q4_0"))
    packed, widened = MATRIX_VALUES * 18 // 32 + GAIN_BYTES, MATRIX_VALUES * 2 + GAIN_BYTES
    settings = report.pop("settings")
    assert [(each["backend"], each["weights"], each["bytes_per_step"]) for each in settings] == [
        ("cpu", "packed", packed),
        ("xla", "packed", packed),
        ("xla", "bf16", widened),
    ]
    assert report == settings[0]

    monkeypatch.setattr(memory, "free_memory", lambda _: (packed * 3, "it"))
    with pytest.warns(jaxir.JaxirWarning, match="bf16 weights is left out"):
        table = bench("--compare", "--type", "q4_0")
    assert [line.split()[:2] for line in table.splitlines()[1:]] == [["cpu", "packed"], ["xla", "packed"]]


@pytest.mark.slow
@pytest.mark.usefixtures("small")
def test_bench_in_bf16_on_a_mesh():
    report = json.loads(bench("--json", "--weights", "bf16", "--mesh", "tensor=2"))
    assert report["bytes_per_step"] == 2 * MATRIX_VALUES + 2 * GAIN_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("name", synthetic.SHAPES)
def test_the_models_compute_ordinary_numbers_and_the_same_on_a_mesh(name):
    made_up = synthetic.checkpoint(synthetic.small(synthetic.SHAPES[name]), "Q4_K_M")
    logits = jaxir.load(made_up, precision="exact").logits(list(range(12)))
    assert 0.5 < np.std(logits) < 2
    assert len(set(np.argmax(logits, -1))) > 6
    divided = jaxir.load(made_up, precision="exact", mesh="tensor=2")
    assert len(meshes.bytes_by_device(divided.model)) == 2
    np.testing.assert_allclose(divided.logits(list(range(12))), logits, atol=1e-3)
