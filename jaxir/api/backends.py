"""Chooses the back end for a device and a precision."""

import warnings
from dataclasses import replace
from typing import Literal, get_args

import jax
from jax.sharding import Mesh

from jaxir.errors import JaxirError, JaxirWarning
from jaxir.host import check_not_forked
from jaxir.ops import native
from jaxir.ops.backend import XLA, Backend
from jaxir.ops.native.backend import CPU

BackendName = Literal["cpu", "cuda", "xla"]


def choose_backend(precision: str, mesh: Mesh | None = None, name: BackendName | None = None) -> Backend:
    check_not_forked()
    if precision not in ("fast", "exact"):
        raise JaxirError(f'precision must be "fast" or "exact", not {precision!r}')
    if name not in (None, *get_args(BackendName)):
        raise JaxirError(f"backend must be one of {', '.join(get_args(BackendName))}, not {name!r}")
    device = mesh.local_devices[0] if mesh else jax.local_devices()[0]
    plain = replace(XLA, activations="f32" if device.platform == "cpu" else "bf16", mesh=mesh)
    if name == "cuda" or (name is None and _is_nvidia(device)):
        backend = _cuda(device, plain)
    elif name != "xla" and device.platform == "cpu" and mesh is None and native.available():
        backend = CPU
    elif name == "cpu":
        raise JaxirError(
            'backend="cpu" needs its kernels built, no mesh, and JAX on the CPU, as with JAX_PLATFORMS=cpu'
        )
    else:
        backend = plain
    return backend.in_f32() if precision == "exact" else backend


def _is_nvidia(device: jax.Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def _cuda(device: jax.Device, plain: Backend) -> Backend:
    """Imported here, so that starting on a CPU does not pay for it."""
    from jaxir.api.self_check import fault_on
    from jaxir.ops.cuda.backend import on_mesh
    from jaxir.ops.cuda.launch import connect

    if device.platform == "cpu":
        connect()
        warnings.warn(
            "there is no GPU, so the CUDA kernels are emulated, very slowly", JaxirWarning, stacklevel=4
        )
    elif not _is_nvidia(device):
        raise JaxirError(f'backend="cuda" cannot run on a {device.device_kind}')
    elif fault := fault_on(device):
        message = f"jaxir runs on plain XLA, which is much slower than its CUDA kernels, because {fault}"
        warnings.warn(message, JaxirWarning, stacklevel=4)
        return plain
    return on_mesh(plain.mesh)


def prefers_bf16(backend: Backend) -> bool:
    """Plain XLA on an accelerator decodes a whole matrix into memory for each product of several rows."""
    return backend.activations == "bf16" and backend.kernels.linear is None


def default_kv_format(backend: Backend, precision: str) -> str:
    return "f32" if precision == "exact" else "bf16" if backend.activations == "bf16" else "f16"
