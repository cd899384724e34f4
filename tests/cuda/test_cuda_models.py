"""Whole models on the CUDA kernels, against the CPU kernels in exact precision."""

import json
from dataclasses import replace

import jax
import jsonschema
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import log_softmax

import jaxir
from jaxir.convert.packing import pack_model
from jaxir.convert.sources import open_model
from jaxir.evaluate import synthetic
from jaxir.ops.native.backend import CPU
from tests.support import hybrid_families, meshes, models
from tests.support.adapters import random_adapter
from tests.support.hybrid import hybrid_document
from tests.support.transformers_models import reference_logits

PROMPT = list(b"abcdabcdabcdab")
EXACT = CPU.in_f32()


def cpu_logits(source, ids, backend=EXACT):
    """Also where the default device is a GPU."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        model = pack_model(*open_model(source, None), backend, "f32")
        return np.asarray(jaxir.forward(model, jaxir.init_state(model, 1, len(ids)), np.int32([ids]))[0][0])


def assert_agrees(model, source):
    """As nearly as the CPU kernels do in fast precision, since a random model magnifies any rounding."""
    exact, fast = cpu_logits(source, PROMPT), cpu_logits(source, PROMPT, CPU)
    error = np.linalg.norm(prefill_then_decode(model, PROMPT) - exact)
    assert error < min(1.2 * np.linalg.norm(fast - exact), 0.1 * np.linalg.norm(exact))


def assert_greedy(source, prompt, out):
    """Each token is the CPU's best, or ties with it within rounding, and has the CPU's log-probability."""
    scores = log_softmax(cpu_logits(source, prompt + out.tokens)[len(prompt) - 1 : -1], 1)
    chosen = scores[np.arange(len(scores)), out.tokens]
    np.testing.assert_allclose(chosen, scores.max(1), atol=0.3)
    np.testing.assert_allclose([each.logprob for each in out.logprobs], chosen, atol=0.3)


@pytest.fixture(scope="module")
def llm(tiny_file):
    return jaxir.load(tiny_file, backend="cuda")


def test_generation(llm, tiny_file):
    assert llm.model.backend.name == "cuda"
    out = llm.generate(PROMPT, max_tokens=12, ignore_eos=True, logprobs=2)
    assert len(out.tokens) == 12
    assert_greedy(tiny_file, PROMPT, out)


@pytest.mark.slow
def test_a_batch_with_a_long_prompt(llm, tiny_file):
    prompts = [PROMPT, [5], list(range(140))]
    for prompt, out in zip(prompts, llm.generate_batch(prompts, max_tokens=6, logprobs=0), strict=True):
        assert_greedy(tiny_file, prompt, out)


@pytest.mark.slow
def test_scoring(llm, tiny_file):
    expected = log_softmax(cpu_logits(tiny_file, PROMPT), 1)[np.arange(9, 13), PROMPT[10:]].sum()
    assert llm.score([(PROMPT[:10], PROMPT[10:])])[0].logprob == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_a_grammar_runs_in_the_plain_loop(llm, monkeypatch):
    monkeypatch.delattr("jaxir.engine.device.loop.Burst.speculative")
    fields = {"long_key": {"enum": ["yes", "no"]}, "n": {"type": "integer", "minimum": 0, "maximum": 99}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    out = llm.generate(PROMPT, schema=schema, temperature=1, top_k=40, top_p=0.9, seed=0)
    jsonschema.validate(json.loads(out.text), schema)


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_speculation(tiny_file, draft):
    drafter = tiny_file if draft == "model" else draft
    llm = jaxir.load(tiny_file, backend="cuda", draft=drafter, draft_policy="fixed:width=2,depth=2")
    out = llm.generate(PROMPT, max_tokens=12, ignore_eos=True, logprobs=0)
    assert out.usage.drafted > 0
    assert_greedy(tiny_file, PROMPT, out)


def prefill_then_decode(model, ids):
    step, state = jax.jit(jaxir.forward), jaxir.init_state(model, 2, 64)
    logits = []
    for part in (ids[:-2], ids[-2:-1], ids[-1:]):
        new, state = step(model, state, np.int32([part, part]))
        logits.append(new[1])
    return np.concatenate(logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", synthetic.SHAPES)
def test_the_published_shapes_in_small(name):
    source = synthetic.checkpoint(synthetic.small(synthetic.SHAPES[name]), "Q4_K_M")
    model = jaxir.load(source, backend="cuda", ctx=64).model
    assert_agrees(model, source)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 0.1), ("exact", 1e-4)])
def test_a_document_with_every_kind_of_state(tmp_path, precision, tolerance):
    models.write_document(path := tmp_path / "model.gguf", hybrid_document())
    model, ids = (
        jaxir.load(path, backend="cuda", precision=precision).model,
        [each % 11 for each in range(14)],
    )
    models.assert_close(prefill_then_decode(model, ids), cpu_logits(path, ids), tolerance)


@pytest.mark.slow
def test_mamba_2_runs_on_the_delta_rules_kernel(tmp_path):
    expected = reference_logits(
        hybrid_families.saved("nemotron-latent-moe", tmp_path), ids := list(range(14))
    )
    model = jaxir.load(tmp_path, backend="cuda", precision="exact", ctx=64).model
    assert "DeltaRule<8, 4, 0>" in hybrid_families.lowered_step(model)
    models.assert_close(prefill_then_decode(model, ids), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "experts"), [("tensor=4", 0), ("data=2,tensor=2", 0), ("data=2,tensor=2", 4)]
)
def test_a_mesh(tmp_path, mesh, experts):
    if jax.local_device_count() < 4:
        pytest.skip("needs four devices")
    path = meshes.write_divisible(tmp_path / "model.gguf", experts)
    llm = jaxir.load(path, backend="cuda", mesh=mesh, ctx=64)
    assert_agrees(llm.model, path)
    assert_greedy(path, PROMPT, llm.generate(PROMPT, max_tokens=4, logprobs=0, ignore_eos=True))
    assert llm.generate(PROMPT, schema=["left", "right"], temperature=1, top_k=9).text in ("left", "right")


@pytest.mark.slow
def test_the_gradient_is_the_plain_definitions(llm, tiny_file):
    def gradient(model):
        def loss(arrays):
            own = replace(model, arrays=arrays)
            return jaxir.forward(own, jaxir.init_state(own, 1, 32), np.int32([PROMPT]))[0][0, -1, 7]

        return np.concatenate(
            [each.ravel() for each in jax.tree.leaves(jax.jit(jax.grad(loss))(model.arrays))]
        )

    expected = gradient(jaxir.load(tiny_file, backend="xla", precision="exact").model)
    assert np.linalg.norm(gradient(llm.model) - expected) < 0.1 * np.linalg.norm(expected)


def test_a_row_of_nan_fails_its_own_request(tmp_path):
    llm = jaxir.load(models.write_poisoned(tmp_path / "model.gguf"), backend="cuda")
    clean = llm.generate(PROMPT, max_tokens=3).tokens
    with pytest.raises(jaxir.JaxirError, match="finite"):
        llm.generate([*PROMPT[:-2], models.POISON, 3], max_tokens=3)
    assert llm.generate(PROMPT, max_tokens=3).tokens == clean


@pytest.mark.slow
def test_an_adapters_gradient(llm, tiny_file):
    def loss(adapter, model):
        return jaxir.apply(model, [PROMPT[:-1]], adapter=adapter, targets=[PROMPT[1:]]).sum()

    def gradient(model):
        return ravel_pytree(jax.jit(jax.grad(loss))(random_adapter(model), model))[0]

    expected = gradient(jaxir.load(tiny_file, backend="xla", precision="exact").model)
    assert np.linalg.norm(gradient(llm.model) - expected) < 0.2 * np.linalg.norm(expected)
