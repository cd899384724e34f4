"""The CUDA kernels under NVRTC for each generation of GPU, and emulated under the sanitizers."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import jaxir
from jaxir.api import self_check
from jaxir.evaluate import synthetic
from jaxir.ops.attention import Cells, attention
from jaxir.ops.cache import CACHE_FORMATS, Pool
from jaxir.ops.cuda import compiler
from jaxir.ops.cuda.backend import CUDA
from jaxir.ops.formats import FORMATS
from jaxir.ops.linear import linear
from tests.ops.test_linear import stack
from tests.support.data import ROOT

pytestmark = pytest.mark.slow


def entry_points(function, *operands):
    """The source of each kernel that a function launches."""

    def within(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "ffi_call":
                yield dict(equation.params["attributes"])["source"]
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from within(inner)

    return set(within(jax.make_jaxpr(function)(*operands).jaxpr))


def of_models():
    def step(tokens, model):
        return jaxir.forward(model, jaxir.init_state(model, len(tokens), 2048), tokens)

    for name, type in [("llama-8b", "Q8_0"), *((name, "Q4_K_M") for name in synthetic.SHAPES)]:
        model = synthetic.abstract_model(synthetic.SHAPES[name], type, CUDA)
        for shape in [(1, 1), (8, 1), (128, 1), (1, 256)]:
            yield from entry_points(step, np.zeros(shape, np.int32), model)


def of_every_type():
    for name in FORMATS:
        packed, _ = stack([name], 32, 4096, tiled=False)
        for rows in (1, 16, 32, 128, 256):
            yield from entry_points(
                lambda x, w: linear(x, (w,), 0, jnp.zeros(len(x), jnp.int32), CUDA),
                jnp.zeros((rows, 4096)),
                packed,
            )


def of_every_cache():
    def attend(format, key_dim, value_dim, span):
        q, pool = jnp.zeros((span, 16, key_dim)), Pool.empty(2, 1, key_dim, value_dim, 64, format)
        cells, k = Cells.causal(jnp.zeros(1, jnp.int32), jnp.arange(span)[None]), q[:, :1]
        return attention(
            q, k, k[..., : value_dim or 512], pool, 1, jnp.arange(64)[None], cells, 1.0, 30.0, None, CUDA
        )

    for format in CACHE_FORMATS:
        for sizes in [(64, 64, 1), (128, 128, 64), (256, 256, 1), (576, 0, 64)]:
            yield from entry_points(partial(attend, format, *sizes))


def of_the_first_use():
    for _, function, operands in self_check.cases():
        yield from entry_points(partial(function, backend=CUDA), *operands)


@pytest.fixture
def _nvrtc():
    try:
        compiler.nvrtc_version()
    except jaxir.JaxirError as error:
        pytest.skip(str(error))


@pytest.mark.usefixtures("_nvrtc")
@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize("kernels", [of_models, of_every_type, of_every_cache, of_the_first_use])
def test_no_kernel_spills(kernels, capability):
    sources = sorted(set(kernels()))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        builds = list(threads.map(partial(compiler.build, capability=capability), sources))
    assert all(each.registers and each.cubin.startswith(b"\x7fELF") for each in builds)
    spilling = {
        re.search(r"\{ (.*?)\{", s)[1]: b.spilled_bytes
        for s, b in zip(sources, builds, strict=True)
        if b.spilled_bytes
    }
    assert not spilling
    print(f"{len(builds)} kernels, of at most {max(each.registers for each in builds)} registers")


@pytest.mark.usefixtures("_nvrtc")
def test_a_damaged_cubin_in_the_cache_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXIR_CACHE", str(tmp_path))
    source = next(each for each in of_the_first_use() if "Rope" in each)
    cubin = compiler.for_gpu(source, 90)
    (path,) = tmp_path.rglob("*.cubin")
    path.write_bytes(path.read_bytes()[:-100])
    assert compiler.for_gpu(source, 90) == cubin
    monkeypatch.delattr(compiler, "build")
    assert compiler.for_gpu(source, 90) == cubin


@pytest.mark.parametrize("name", ["linear", "attention", "small_ops"])
def test_the_kernels_tests_pass_under_the_sanitizers(name):
    """The runtime is loaded first, so that it also guards the buffers that XLA allocates."""
    libraries = [
        subprocess.run(["c++", f"-print-file-name={each}"], capture_output=True, text=True).stdout.strip()
        for each in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, libraries)):
        pytest.skip("needs GCC's AddressSanitizer")
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "CXXFLAGS": "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, "-m", "pytest", "-xsq", "-m", "", f"tests/cuda/test_cuda_{name}.py"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
