"""What an accelerator would run: lowered for one, or compiled for the CPU with the same settings."""

from dataclasses import replace

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

import jaxir
from jaxir.engine import decode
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
