"""Chooses the back end for a device and a precision."""

from dataclasses import replace
from typing import Literal, get_args

import jax
from jax.sharding import Mesh

from jaxir.errors import JaxirError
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
    platform = mesh.devices.flat[0].platform if mesh else jax.default_backend()
    if name in (None, "cpu") and platform == "cpu" and mesh is None and native.available():
        backend = CPU
    elif name == "cpu":
        raise JaxirError('backend="cpu" needs its kernels built, a CPU as the default device, and no mesh')
    else:
        backend = replace(XLA, activations="f32" if platform == "cpu" else "bf16", mesh=mesh)
    return backend.in_f32() if precision == "exact" else backend


def default_kv_format(backend: Backend, precision: str) -> str:
    return "f32" if precision == "exact" else "bf16" if backend.activations == "bf16" else "f16"
