"""Attention over a pool whose pages are divided among devices, against the textbook."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxir.api.mesh import make_mesh
from jaxir.ops.backend import XLA
from jaxir.ops.cuda.backend import on_mesh
from tests.ops import test_attention as cases
from tests.support.models import assert_close, quick_and_slow

GRID = "data=2,tensor=2"


@pytest.mark.parametrize("name", quick_and_slow(["sparse", "window", "latent", "odd", "grouped"], 1))
def test_devices_attend_over_their_own_pages(name):
    out, pool = cases.run(name, "f32", replace(XLA, mesh=make_mesh(GRID)), cases.CHUNKS, stale=np.nan)
    assert_close(out, cases.textbook(name))
    assert pool.keys.sharding.shard_shape(pool.keys.shape)[1] == cases.WIDTH


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), [("sparse", "f16"), ("window", "q8"), ("latent", "bf16")])
def test_the_cuda_kernels_do_too(name, format):
    out, pool = cases.run(name, format, on_mesh(make_mesh(GRID)), cases.CHUNKS)
    expected, expected_pool = cases.plain_run(name, format)
    assert_close(out, expected, 0.02)
    jax.tree.map(np.testing.assert_array_equal, pool, expected_pool)
