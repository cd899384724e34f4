"""The tiny model has 320 positions, and its cache takes 512 bytes a token."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxir
from jaxir import host
from jaxir.engine import memory
from jaxir.trace.state import recurrent_bytes
from tests.reference import published
from tests.support import engines, models

TOKEN = 512


@pytest.fixture
def spare(tiny, monkeypatch):
    """Leaves so many bytes free beyond the weights."""

    def leave(count, model=tiny.model):
        free = count + sum(leaf.nbytes for leaf in jax.tree.leaves(model))
        monkeypatch.setattr(host, "free_memory", lambda: free)
        return free

    return leave


def summary(admission):
    return admission.verdict, admission.configured_ctx, admission.effective_ctx


def denial(path, **keywords):
    with pytest.raises(jaxir.DeniedError) as caught:
        jaxir.load(path, **keywords)
    return caught.value


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, ("fit", 320, 320)),
        ({"ctx": 50}, ("fit", 50, 50)),
        ({"ctx": 999}, ("capped", 999, 320)),
        ({"cache_bytes": 100 * TOKEN}, ("capped", 320, 96)),
    ],
    ids=str,
)
def test_the_verdict_and_the_bytes_that_are_then_taken(tiny_file, keywords, expected):
    llm = jaxir.load(tiny_file, **keywords)
    assert summary(llm.admission) == expected
    held = jax.tree.leaves((llm.model, engines.slots(llm).pools))
    assert llm.admission.needed_bytes == sum(leaf.nbytes for leaf in held) < llm.admission.free_bytes


def test_little_memory_caps_the_default_context(tiny_file, spare):
    free = spare(170 * TOKEN)
    with pytest.warns(jaxir.JaxirWarning, match="room for a context of 96 tokens"):
        llm = jaxir.load(tiny_file)
    assert (*summary(llm.admission), llm.ctx, llm.admission.free_bytes) == ("capped", 320, 96, 96, free)
    with pytest.raises(jaxir.JaxirError, match="the context holds 96"):
        llm.logits([1] * 97)


def test_a_context_that_is_asked_for_is_met_or_denied_with_the_one_that_fits(tiny_file, spare):
    spare(170 * TOKEN)
    error = denial(tiny_file, ctx=161)
    assert summary(error.admission) == ("denied", 161, 160)
    assert "160 tokens fit" in str(error)
    assert summary(jaxir.load(tiny_file, ctx=160).admission) == ("fit", 160, 160)
    assert denial(tiny_file, cache_bytes=200 * TOKEN).admission.effective_ctx == 160


def test_widened_weights_and_copies_on_simulated_devices_count(tiny_file, spare):
    spare(64 * TOKEN)
    assert jaxir.load(tiny_file, ctx=32).admission.verdict == "fit"
    for keywords in ({"weights": "bf16"}, {"mesh": "data=2"}):
        assert summary(denial(tiny_file, ctx=32, **keywords).admission) == ("denied", 32, 0)


def test_recurrent_states_count(tmp_path, spare):
    models.write_document(path := tmp_path / "model.gguf", published.published("tp_mamba1_recurrence"))
    model = jaxir.load(path).model
    state = sum(leaf.nbytes for leaf in jax.tree.leaves(jaxir.init_state(model, 1, 8).recurrent))
    assert state == recurrent_bytes(model.plan)
    free = spare(96 * state, model)
    assert jaxir.load(path, ctx=8).admission == jaxir.Admission("fit", 8, 8, free, free, 96)
    spare(21 * state, model)
    with pytest.warns(jaxir.JaxirWarning, match="11 recurrent states"):
        assert jaxir.load(path, ctx=8).admission.verdict == "capped"
    spare(state - 1, model)
    assert denial(path).admission.verdict == "denied"


def mesh_of(*devices):
    return Mock(
        Mesh, devices=np.array(devices), local_devices=devices, shape={"data": 1}, is_multi_process=False
    )


def test_the_fullest_accelerator_and_the_host_both_limit(tiny, monkeypatch):
    def device(used):
        return SimpleNamespace(
            platform="gpu", memory_stats=lambda: {"bytes_limit": 10**6, "bytes_in_use": used}
        )

    mesh = mesh_of(device(0), device(400_000))
    footprint = memory.Footprint(
        tiny.model.plan, 500_000, page={"kv": 10_000}, state=0, whole_page={"kv": 20_000}, staging=9000
    )
    sizes = memory.admit([footprint], 320, None, mesh)
    assert (sizes.admission, sizes.caches[0].pages) == (
        jaxir.Admission("fit", 320, 320, 600_000, 600_000),
        {"kv": 10},
    )
    with pytest.raises(jaxir.DeniedError, match="128 tokens fit"):  # a second model has the same pages
        memory.admit([footprint, footprint._replace(weights=20_000)], 320, None, mesh)
    monkeypatch.setattr(host, "free_memory", lambda: 8000)
    with pytest.raises(jaxir.DeniedError, match="of host memory"):
        memory.admit([footprint], 320, None, mesh)


@pytest.mark.parametrize(
    ("platform", "spare", "ctx", "pool"),
    [("cpu", 64, 131_072, 16), ("cpu", 20, 65_536, 8), ("cpu", 6, 32_768, 4), ("gpu", 64, 131_072, 56)],
)
def test_the_defaults_for_a_model_of_llama_8bs_size(tiny, monkeypatch, recwarn, platform, spare, ctx, pool):
    """In GiB: what the weights leave, and about what the pool takes."""
    monkeypatch.setattr(memory, "free_memory", lambda _: (spare * 2**30, "it"))
    mesh, page = mesh_of(SimpleNamespace(platform=platform)), {"kv": 2**22}
    footprint = memory.Footprint(replace(tiny.model.plan, ctx=131_072), 0, page, 0, page, 0)
    admission = memory.admit([footprint], None, None, mesh).admission
    assert admission.effective_ctx == ctx
    assert pool <= admission.needed_bytes / 2**30 <= pool + 2
    assert len(recwarn) == (ctx < 131_072)
