"""What an accelerator would run: lowered for one, or compiled for the CPU with the same settings."""

import shutil
import sys
from dataclasses import replace
from functools import partial

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

import jaxir
from jaxir.engine import decode, memory
from jaxir.evaluate.batch.job import run_job
from jaxir.ops.backend import XLA
from tests.support import meshes, models

TOKENS = np.random.default_rng(0).integers(256, size=(4, 16)).astype(np.int32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return meshes.write_divisible(tmp_path_factory.mktemp("accelerators") / "model.gguf")


def as_on_an_accelerator(path, **keywords):
    model = jaxir.load(path, backend="xla", kv_format="bf16", **keywords).model
    return replace(model, backend=replace(model.backend, activations="bf16"))


def exported(function, *operands):
    """For both platforms at once. `jax.export` refuses host callbacks, and custom calls of our own."""
    leaves, structure = jax.tree.flatten(operands)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
    return jax.export.export(flat, platforms=["cuda", "tpu"])(*leaves)


@pytest.mark.parametrize("mesh", [None, "data=2,tensor=2"])
def test_prefill_and_decode_under_a_grammar_are_exported(path, mesh):
    def generate(model, state, tokens, tables):
        _, state = jaxir.forward(model, state, tokens[:, :-1])
        key = jax.random.key(0)
        return decode.decode(model, state, tokens[:, -1], key, 4, grammar=tables, temperature=0.8, top_p=0.9)

    model = as_on_an_accelerator(path, mesh=mesh)
    tables = jaxir.bind_grammars(model, [{"type": "array"}, None] * 2)
    program = exported(
        generate, model, jax.eval_shape(lambda: jaxir.init_state(model, 4, 64)), TOKENS, tables
    )
    text = program.mlir_module()
    assert (program.platforms, program.nr_devices) == (("cuda", "tpu"), 4 if mesh else 1)
    products = [line for line in text.splitlines() if "= stablehlo.dot_general" in line]
    assert len(products) > 10
    assert all(line.count("xbf16>") == 2 for line in products)
    assert "callback" not in text
    assert "jaxir_" not in text


def test_attention_takes_memory_in_proportion_to_the_length(tmp_path):
    model = as_on_an_accelerator(
        models.write_llama(tmp_path / "long.gguf", metadata={"llama.context_length": 2**14})
    )

    def working_bytes(length):
        state = jax.eval_shape(lambda: jaxir.init_state(model, 1, length))
        step = jax.jit(jaxir.forward, donate_argnums=1, static_argnames="last")
        compiled = step.lower(model, state, np.zeros((1, length), np.int32), last=1).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    short, long = working_bytes(2**11), working_bytes(2**14)
    assert long < 9 * short
    assert long < 2**28  # one head's scores alone would take 2**30


@pytest.mark.parametrize(("backend", "mesh"), [("cpu", None), ("xla", None), ("xla", "tensor=2")])
def test_weights_are_widened_to_bf16_on_request(path, backend, mesh):
    llm = jaxir.load(path, backend=backend, mesh=mesh, weights="bf16")
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    assert {part.format.name for stack in llm.model.matrices.values() for part in stack.parts} == {"BF16"}
    name = "blk.{i}.ffn_down.weight"
    for member, tensor in enumerate(stored[each] for each in llm.model.plan.stacks[name].tensors):
        expected = gguf.dequantize(tensor.data, tensor.tensor_type).astype(ml_dtypes.bfloat16)
        read = jax.jit(lambda stack, member: stack.bf16_matrix(member))
        np.testing.assert_array_equal(read(llm.model.matrices[name], member), expected)


@pytest.fixture
def accelerator(monkeypatch):
    backend = replace(XLA, activations="bf16")
    monkeypatch.setattr(sys.modules["jaxir.api.load"], "choose_backend", lambda *_: backend)


def packed_stacks(llm):
    return {name for name, stack in llm.model.matrices.items() if stack.parts[0].format.low_bits}


@pytest.mark.usefixtures("accelerator")
def test_plain_xla_on_an_accelerator_widens_weights_that_fit_with_room_to_spare(tiny_file, monkeypatch):
    load = partial(jaxir.load, tiny_file, cache_bytes=2**16)
    packed, widened = load(weights="packed"), load()
    assert packed_stacks(widened) == {"token_embd.weight"} < packed_stacks(packed)
    monkeypatch.setattr(memory, "free_memory", lambda _: (widened.admission.needed_bytes * 5 // 4, "it"))
    assert packed_stacks(load()) == packed_stacks(packed)


def test_a_cpu_keeps_weights_packed(tiny, tiny_file):
    assert (
        packed_stacks(jaxir.load(tiny_file, backend="xla")) == packed_stacks(tiny) == set(tiny.model.matrices)
    )


@pytest.mark.slow
@pytest.mark.usefixtures("accelerator")
def test_a_model_that_was_widened_unasked_goes_on_with_the_jobs_and_sessions_of_the_packed_one(
    tiny_file, tmp_path
):
    packed, widened = jaxir.load(tiny_file, weights="packed"), jaxir.load(tiny_file)
    session = packed.session()
    session.forward([1, 2, 3])
    session.save(tmp_path / "session")
    (restored := widened.session()).load(tmp_path / "session")
    assert list(restored.tokens) == [1, 2, 3]

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"context": "a", "choices": ["b", "c"]}\n' * 2)
    run_job(lambda: packed, source, target, {})
    whole = target.read_text()
    target.write_text(whole.splitlines(keepends=True)[0])
    run_job(lambda: widened, source, target, {})
    assert target.read_text() == whole


@pytest.mark.usefixtures("accelerator")
def test_a_widened_model_never_takes_the_identity_of_a_file_that_replaced_its_own(tiny_file, tmp_path):
    llm = jaxir.load(path := shutil.copy(tiny_file, tmp_path / "model.gguf"))
    models.write_llama(tmp_path / "other.gguf", seed=1).replace(path)
    with pytest.raises(jaxir.JaxirError, match="has changed since it was loaded"):
        llm.session().save(tmp_path / "session")
