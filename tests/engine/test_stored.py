"""Programs that are kept between processes. Forgetting JAX's own caches stands for a new process."""

import os
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxir
from jaxir.engine.stored import programs
from jaxir.engine.stored.folder import Folder
from jaxir.engine.stored.outlines import outline
from jaxir.ops.formats import FORMATS
from tests.support import models


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """Keeps programs in `tmp_path / "kept"`, and lists those that had to be traced."""
    seen, export = [], programs._exported
    monkeypatch.setattr(programs, "_folder", Folder(tmp_path / "kept"))
    monkeypatch.setattr(programs, "_source_has_changed", lambda: False)
    monkeypatch.setattr(programs, "_exported", lambda *given: seen.append(given) or export(*given))
    return seen


@programs.stored
def scaled(model, x, factor):
    return {"y": (x * factor * model.plan.vocab, None)}


def run(model, x=np.float32([1, 2]), factor=2):  # noqa: B008
    traced = jax.jit(lambda model, x: scaled(model, x, factor))
    return traced(model, x)["y"][0].tolist()


def test_a_second_start_traces_nothing_and_gives_the_same(tiny_file, traces, monkeypatch):
    def start():
        jax.clear_caches()
        llm = jaxir.load(tiny_file)
        before = llm._engine._runner.stores[0].slots.pools
        reply = llm.generate("Once", max_tokens=6, temperature=1, seed=3, logprobs=2)
        assert all(each.is_deleted() for each in jax.tree.leaves(before) if each.size)
        return reply.tokens, reply.logprobs

    first, second = start(), start()
    assert len(traces) == 2
    monkeypatch.setattr(programs, "_folder", None)
    assert first == second == start()


def test_whatever_a_program_depends_on_names_it(tiny, traces, tmp_path, monkeypatch):
    model, vocab = tiny.model, tiny.model.plan.vocab
    assert run(model) == run(model) == [2 * vocab, 4 * vocab]
    assert len(traces) == 1
    assert run(model, factor=3) == [3 * vocab, 6 * vocab]
    assert run(model, np.float32([1])) == run(model, np.int32([1])) == [2 * vocab]
    run(replace(model, backend=model.backend.in_f32()))
    run(replace(model, kv_format="q8"))
    run(jaxir.load(models.write_llama(tmp_path / "a.gguf", models.Storage.Q4_0)).model)
    theta = {"llama.rope.freq_base": np.float32(123)}
    run(jaxir.load(models.write_llama(tmp_path / "b.gguf", metadata=theta)).model)
    with jax.default_matmul_precision("highest"):
        run(model)
    monkeypatch.setattr(programs, "_software", lambda: ["another"])
    run(model)
    assert len(traces) == 10


def test_every_format_has_its_own_outline_and_a_closure_has_none():
    assert len({repr(outline(each)) for each in FORMATS.values()}) == len(FORMATS)
    with pytest.raises(TypeError, match="cannot depend on"):
        outline([lambda: 0])


def test_an_edit_to_the_source_is_seen_and_a_running_process_then_keeps_nothing(tmp_path, monkeypatch):
    package = {path.relative_to(programs._PACKAGE).as_posix() for path in programs._sources()}
    assert {"ops/native/backend.py", "trace/step.py", "engine/device/loop.py"} <= package
    monkeypatch.setattr(programs, "_sources", lambda: [tmp_path / "step.py"])
    digests = []
    for text in ("a = 1", "a = 2"):
        (tmp_path / "step.py").write_text(text)
        digests.append(programs._software.__wrapped__())
    assert digests[0] != digests[1]
    assert programs._source_has_changed()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"\xff" + data[100:]]
)
def test_a_damaged_program_is_traced_again_and_replaced(tiny, traces, tmp_path, damage):
    expected = run(tiny.model)
    (path,) = (tmp_path / "kept").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert run(tiny.model) == run(tiny.model) == expected
    assert len(traces) == 2


def test_a_folder_that_cannot_be_written_keeps_nothing(tiny, traces, tmp_path):
    (tmp_path / "kept").touch()
    assert run(tiny.model) == run(tiny.model)
    assert len(traces) == 2


def test_a_file_under_another_name_is_not_trusted(tmp_path):
    Folder(tmp_path).put("a", b"value")
    (tmp_path / "a").rename(tmp_path / "b")
    assert Folder(tmp_path).get("b") is None


def test_a_full_folder_drops_what_was_used_longest_ago(tmp_path):
    folder = Folder(tmp_path, max_bytes=2500)
    for age, key in enumerate("ab"):
        folder.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    assert folder.get("a") == bytes(1000)
    folder.put("c", bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]
