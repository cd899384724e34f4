"""The check that a device must pass, and what happens when it does not."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest

import jaxir
from jaxir.api import backends, self_check
from jaxir.ops.cuda import compiler, launch
from jaxir.ops.cuda.backend import CUDA


def test_every_kernel_passes():
    self_check.compare(list(self_check.cases()))


class Gpu:
    """Stands in for a device, while the kernels run wherever they would."""

    platform, device_kind = "gpu", "Test GPU"
    client = SimpleNamespace(platform_version="PJRT C API\ncuda 13000")

    def __init__(self, compute_capability="9.0"):
        self.compute_capability = compute_capability


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """The back end that `load` would give a device."""
    real, every_case = jax.default_device(jax.local_devices()[0]), list(self_check.cases())
    monkeypatch.setenv("JAXIR_CACHE", str(tmp_path))
    monkeypatch.setattr(jax, "default_device", lambda _: real)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: "13")
    monkeypatch.setattr(self_check, "cases", lambda: [case for case in every_case if case[0] == "RoPE"])

    def run(device):
        monkeypatch.setattr(jax, "local_devices", lambda: [device])
        return backends.choose_backend("fast")

    return run


def break_rope(monkeypatch, kernel):
    monkeypatch.setattr(self_check, "CUDA", replace(CUDA, kernels=CUDA.kernels._replace(rope=kernel)))


def test_a_device_that_passes_gets_the_kernels_and_is_not_checked_again(choose, monkeypatch):
    assert choose(Gpu()) == CUDA
    monkeypatch.delattr(self_check, "compare")
    assert choose(Gpu()) == CUDA


def unturned(q, k, *_, interleaved):
    return q, k


def malformed(q, k, *_, interleaved):
    launch.launch("rope", "NoSuchKernel", (1,), 32, out=(out := launch.Out(q.shape)))
    return out.value, k


@pytest.mark.parametrize(
    ("capability", "kernel", "cause"),
    [
        ("7.5", unturned, "need compute capability 8.0, and a Test GPU has 7.5"),
        ("8.0", unturned, "RoPE disagrees with its definition"),
        ("12.0", malformed, "NoSuchKernel"),
    ],
)
def test_any_other_falls_back_to_plain_xla_and_says_why(
    choose, monkeypatch, tmp_path, capability, kernel, cause
):
    break_rope(monkeypatch, kernel)
    with pytest.warns(jaxir.JaxirWarning, match=f"(?s)plain XLA.*{cause}"):
        backend = choose(Gpu(capability))
    assert (backend.name, backend.activations) == ("xla", "bf16")
    assert not list(tmp_path.rglob("*.passed"))


def test_a_back_end_that_cannot_be_had_is_named(tiny_file):
    with pytest.raises(jaxir.JaxirError, match="cpu, cuda, xla, not 'metal'"):
        jaxir.load(tiny_file, backend="metal")
    with pytest.raises(jaxir.JaxirError, match="no mesh"):
        jaxir.load(tiny_file, backend="cpu", mesh="tensor=1")


def test_emulation_is_announced(tiny_file):
    if jax.default_backend() != "cpu":
        pytest.skip("there is a GPU")
    with pytest.warns(jaxir.JaxirWarning, match="emulated"):
        jaxir.load(tiny_file, backend="cuda")
