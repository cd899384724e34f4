"""One model on four simulated devices. The reference is the native path on one."""

import os
import subprocess
import sys
from functools import cache

import gguf
import jax
import numpy as np
import pytest

import jaxir
from jaxir.api.mesh import make_mesh
from jaxir.convert.checkpoint import Tensor
from jaxir.convert.packing import pack_stack
from jaxir.ops.formats import FORMATS
from jaxir.ops.packed import Split
from tests.reference import documents, interpreter, published
from tests.support import engines, meshes, models
from tests.support.compilations import compilations
from tests.support.data import ROOT
from tests.support.hybrid import hybrid_document
from tests.support.models import assert_close

IDS = np.random.default_rng(0).integers(256, size=(4, 40)).tolist()
GRID = "data=2,tensor=2"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return meshes.write_divisible(tmp_path_factory.mktemp("mesh") / "model.gguf")


@pytest.fixture(scope="module")
def on(path):
    return cache(lambda mesh: jaxir.load(path, precision="exact", mesh=mesh))


def pools(llm):
    return engines.slots(llm).pools


@cache
def compiled_step(llm, batch, rows):
    state = jax.eval_shape(lambda: jaxir.init_state(llm.model, batch, 320))
    step = jax.jit(jaxir.forward, donate_argnums=1)
    return step.lower(llm.model, state, np.zeros((batch, rows), np.int32)).compile()


@pytest.mark.parametrize(
    "mesh", [GRID, pytest.param("data=4", marks=slow), pytest.param("tensor=4", marks=slow)]
)
def test_four_devices_give_the_results_of_one_and_stay_compiled(on, mesh):
    def results(llm, **keywords):
        batch = llm.generate_batch(IDS, max_tokens=20, ignore_eos=True, **keywords)
        return [each.tokens for each in batch]

    placed = [array.sharding for array in jax.tree.leaves(pools(on(mesh)))]
    assert_close(on(mesh).logits(IDS[0]), on(None).logits(IDS[0]))
    assert results(on(mesh)) == results(on(None))
    expected = results(on(None), temperature=0.7, seed=1)
    results(on(mesh))  # now with what the prefix cache holds
    with compilations() as seconds:
        assert results(on(mesh), temperature=0.7, seed=1) == expected
        on(mesh).logits(IDS[1])
    assert not seconds
    assert [array.sharding for array in jax.tree.leaves(pools(on(mesh)))] == placed


@slow
def test_a_grammar_and_a_saved_session_on_a_mesh(on, tmp_path):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
    assert on(GRID).generate(IDS[0], schema=schema).text == on(None).generate(IDS[0], schema=schema).text
    with on(None).session() as one, on(GRID).session() as four:
        one.forward(IDS[0])
        one.save(tmp_path / "session")
        four.load(tmp_path / "session")
        assert_close(four.forward(IDS[1]), one.forward(IDS[1]))


@pytest.mark.parametrize(("mesh", "tensor"), [("data=4", 1), (GRID, 2), ("tensor=4", 4)])
def test_each_device_holds_its_share_of_weights_and_cache(on, path, mesh, tensor):
    def share(stored):
        whole = len(stored.shape) == 1 or ("ffn_down" in stored.name and tensor == 4)  # two Q6_K blocks a row
        return int(stored.n_bytes) // (1 if whole else tensor)

    weights = sum(map(share, gguf.GGUFReader(path).tensors))
    (whole_pool,) = meshes.bytes_by_device(pools(on(None)))
    assert meshes.bytes_by_device(on(mesh).model) == [weights] * 4
    assert meshes.bytes_by_device(pools(on(mesh))) == [whole_pool // 4] * 4
    assert on(mesh).admission.needed_bytes == weights + whole_pool // 4


@slow
def test_the_data_axis_divides_recurrent_state(tmp_path, monkeypatch):
    models.write_document(path := tmp_path / "model.gguf", hybrid_document())
    one, two = (
        engines.load_with(monkeypatch, path, {"sequences": 4}, precision="exact", mesh=mesh)
        for mesh in (None, "data=2")
    )
    (whole,) = meshes.bytes_by_device(engines.slots(one).states)
    assert meshes.bytes_by_device(engines.slots(two).states) == [whole // 2] * 2
    prompts = [[each % 11 for each in ids[:3]] for ids in IDS]
    for _ in range(2):  # the second time from saved states, and in other slots
        expected = [each.tokens for each in one.generate_batch(prompts, max_tokens=40, ignore_eos=True)]
        found = two.generate_batch(prompts, max_tokens=40, ignore_eos=True)
        assert [each.tokens for each in found] == expected
        prompts = [[*prompt, 5] for prompt in reversed(prompts)]
    assert all(each.usage.cached_tokens for each in found)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_cut_between_its_blocks(name):
    storage = gguf.GGMLQuantizationType[name]
    blocks = models.random_blocks(np.random.default_rng(0), storage, 2 * 6, 512)
    tensors = [Tensor((2, 6, 512), storage, lambda: blocks)]
    whole = pack_stack(tensors, (2, 6, 512), tiled=False)
    for split in Split:
        divided = pack_stack(tensors, (2, 6, 512), tiled=False, mesh=make_mesh(GRID), split=split)
        jax.tree.map(np.testing.assert_array_equal, divided.parts, whole.parts)
        assert meshes.bytes_by_device(divided) == [meshes.bytes_by_device(whole)[0] // 2] * 4


@slow
def test_the_functional_core_scores_a_tree_on_a_mesh(on):
    model, step = on(GRID).model, jax.jit(jaxir.forward, donate_argnums=1)
    tokens = np.array(IDS)[:2, :4]
    logits, state = step(model, jaxir.init_state(model, 2, 64), tokens, parents=np.array([[-1, 0, 0, 2]] * 2))
    assert_close(logits[1, np.array([0, 2, 3])], on(None).logits(tokens[1, [0, 2, 3]]))
    assert state.pools["kv"].keys.sharding.shard_shape(state.pools["kv"].keys.shape)[2] == 2


def test_projections_pair_up_so_that_one_sum_ends_each(on):
    splits = {name.split(".")[-2]: stack.split for name, stack in on(GRID).model.matrices.items()}
    assert {name for name, split in splits.items() if split != Split.ROWS} == {"attn_output", "ffn_down"}
    assert splits["attn_output"] == splits["ffn_down"] == Split.COLUMNS


def test_what_does_not_divide_is_replicated(tiny_file):
    llm = jaxir.load(tiny_file, mesh={"tensor": 4})
    whole = {name.split(".")[-2] for name, stack in llm.model.matrices.items() if stack.split is None}
    assert whole == {"token_embd", "output", "attn_output"}  # 262 rows, and two blocks a row
    assert all(array.is_fully_replicated for array in jax.tree.leaves(pools(llm)))  # two heads


def test_neither_weights_nor_cache_pass_between_devices(on):
    moved = meshes.collectives(compiled_step(on(GRID), 4, 1))
    assert max(size for _, _, size in moved) <= 4 * 256  # the rows; the smallest matrix has 32 times as many
    assert moved.count(("all-reduce", "f32", 2 * 256)) == 3  # two rows: once embedded, twice a layer


@slow
def test_nor_do_they_for_one_sequence(on):
    assert max(size for _, _, size in meshes.collectives(compiled_step(on(GRID), 1, 1))) <= 264  # the logits


@pytest.mark.parametrize(("batch", "rows"), [(4, 1), pytest.param(1, 64, marks=slow)])
def test_each_device_multiplies_its_rows_by_its_share(on, batch, rows):
    text = compiled_step(on(GRID), batch, rows).as_text()
    products = meshes.products(text, "linear")
    assert products == {(batch * rows // 2, width) for width in (256 // 2, 128 // 2, 512 // 2, 264 // 2)}


@slow
@pytest.mark.parametrize(("mesh", "split"), [("tensor=4", Split.CHOICES), (GRID, Split.COLUMNS)])
def test_experts_split_by_features_or_else_one_by_one(tmp_path, mesh, split):
    path = meshes.write_divisible(tmp_path / "model.gguf", experts=4)
    llm = jaxir.load(path, precision="exact", mesh=mesh)
    assert llm.model.matrices["blk.{i}.ffn_down_exps.weight"].split == split
    assert (
        max(meshes.bytes_by_device(llm.model))
        < 1.05 * path.stat().st_size / llm.model.backend.mesh.shape["tensor"]
    )
    assert_close(llm.logits(IDS[0][:16]), jaxir.load(path, precision="exact").logits(IDS[0][:16]))


@slow
@pytest.mark.parametrize("name", ["tp_mamba1_recurrence", "deepseek_v3_4layers", "pk_mor_window"])
def test_other_structures_match_the_interpreter_and_stay_compiled(tmp_path, name):
    document = published.published(name)
    weights = models.write_document(tmp_path / "model.gguf", document)
    llm = jaxir.load(tmp_path / "model.gguf", precision="exact", mesh=GRID)
    ids = list(documents.random_ids(document, np.random.default_rng(0), 30))[:16]
    with llm.session() as session:
        first = session.forward(ids[:12])
        with compilations() as seconds:
            second = session.forward(ids[12:])
    assert not seconds
    assert_close(np.concatenate([first, second]), interpreter.run(document, weights, ids).logits)


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        (lambda: " tensor = 2 , data=2", {"data": 2, "tensor": 2}),
        (lambda: {"data": np.int64(3)}, {"data": 3, "tensor": 1}),
        (lambda: jax.make_mesh((2,), ("tensor",), devices=jax.devices()[2:]), {"data": 1, "tensor": 2}),
        (lambda: jax.make_mesh((4, 1), ("tensor", "data")), {"data": 1, "tensor": 4}),
    ],
)
def test_ways_to_give_a_mesh(path, given, shape):
    model = jaxir.load(path, mesh=given()).model
    assert dict(model.backend.mesh.shape) == shape
    (part,) = model.matrices["output.weight"].parts
    (stored,) = (each.data for each in gguf.GGUFReader(path).tensors if each.name == "output.weight")
    np.testing.assert_array_equal(
        part.fields["low"][0, 0], stored.reshape(264, -1, 34)[..., 2:].reshape(264, -1) ^ 128
    )


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("data=8", "needs 8 devices, but this process has 4; JAX_NUM_CPU_DEVICES=8"),
        ("model=2", "axes are 'data' and 'tensor', not 'model'"),
        ("data=0", "data axis must be an integer of 1 or more"),
        ({"tensor": 2.0}, "tensor axis must be an integer"),
        *((bad, "mesh must be a Mesh") for bad in ("", "2x2", "data=2,data=2", "data=-1", {}, 4)),
    ],
    ids=str,
)
def test_a_bad_mesh_is_refused(tiny_file, mesh, message):
    with pytest.raises(jaxir.JaxirError, match=message):
        jaxir.load(tiny_file, mesh=mesh)


@slow
def test_a_second_start_on_a_mesh_finds_its_programs_compiled(path, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    settings = {"JAXIR_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "jaxir", "run", "hi", "-n", "2", "-m", str(path), "--mesh", GRID]
    first, second = (
        subprocess.run(command, capture_output=True, check=True, cwd=ROOT, env=os.environ | settings)
        for _ in range(2)
    )
    assert first.stdout == second.stdout
    assert first.stderr.count(b"cache hit") == 0
    assert second.stderr.count(b"cache hit") == len(list(tmp_path.glob("xla/jit_*"))) >= 2
