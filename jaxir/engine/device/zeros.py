"""Arrays of zeros that, on a CPU, take memory and time only where they come to be written.

XLA updates a donated array in place only if it allocated it, and copies any that NumPy or `mmap` made. So a
callback is handed XLA's fresh buffers as its results, and maps the system's untouched pages over them.
"""

import ctypes
import mmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

_MAP_FIXED = 0x10  # on Linux and macOS alike


def are_lazy(shardings: Any) -> bool:
    """Whether zeros take memory only where they are written. A mesh may stand for its shardings."""
    return shardings is None and jax.default_backend() == "cpu" and hasattr(mmap, "MAP_PRIVATE")


def zeros_like(shapes: Any, shardings: Any) -> Any:
    """For a pytree of shapes. Without `shardings` they lie on the default device."""
    if are_lazy(shardings):
        leaves, structure = jax.tree.flatten(shapes)
        return jax.tree.unflatten(structure, jax.jit(buffer_callback(_clear_all, leaves))())
    return jax.jit(
        lambda: jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes), out_shardings=shardings
    )()


def _clear_all(_: Any, buffers: list[Any]) -> None:
    for buffer in buffers:
        _clear(np.asarray(buffer).reshape(-1).view(np.uint8))


def _clear(data: np.ndarray) -> None:
    start = -data.ctypes.data % mmap.PAGESIZE
    size = max(len(data) - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    if size and _map_zeros(data.ctypes.data + start, size):
        data[:start] = data[start + size :] = 0
    else:
        data[:] = 0


def _map_zeros(address: int, size: int) -> bool:
    call = ctypes.CDLL(None).mmap
    call.restype, call.argtypes = (
        ctypes.c_void_p,
        [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64],
    )
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    return call(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == address
