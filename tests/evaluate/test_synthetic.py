import json
import math
import statistics

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxir
from jaxir.cli import app
from jaxir.evaluate import speed, synthetic
from tests.support import meshes

SMALL = synthetic.Shape(layers=2, width=64, inner=128, heads=4, kv_heads=2, vocab=96, ctx=64)
MATRIX_VALUES = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64) + 96 * 64  # without the embedding
GAIN_BYTES = 5 * 64 * 4


def bench(*arguments):
    arguments = ["bench", "--synthetic", "-p", "8", "-n", "4", "-r", "1", *arguments]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(synthetic, "LLAMA_8B", SMALL)
    monkeypatch.setattr(speed, "PROBE_BYTES", 2**20)


def test_the_full_shape_has_llama_3_8bs_parameters():
    assert sum(map(math.prod, synthetic.llama(synthetic.LLAMA_8B).shapes.values())) == 8_030_261_248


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


@pytest.mark.slow
@pytest.mark.usefixtures("small")
def test_bench_in_bf16_on_a_mesh():
    report = json.loads(bench("--json", "--weights", "bf16", "--mesh", "tensor=2"))
    assert report["bytes_per_step"] == 2 * MATRIX_VALUES + 2 * GAIN_BYTES


@pytest.mark.parametrize(
    "keywords",
    [{}, *(pytest.param(k, marks=pytest.mark.slow) for k in ({"weights": "bf16"}, {"mesh": "tensor=2"}))],
    ids=str,
)
def test_the_model_computes_ordinary_numbers(keywords):
    llm = jaxir.load(synthetic.llama(SMALL), **keywords)
    assert 0.1 < np.std(llm.logits([1, 2, 3])) < 10
    assert len(meshes.bytes_by_device(llm.model)) == (2 if "mesh" in keywords else 1)
