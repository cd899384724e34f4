"""Loads the C++ kernels, if they were built, and calls them through the XLA FFI."""

import ctypes
import functools
import itertools
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

from jaxir import host
from jaxir.errors import JaxirWarning

HANDLERS = (
    "linear",
    "transposed",
    "conv2d",
    "norm",
    "rope",
    "attention",
    "attention_gradient",
    "convolution",
    "delta_rule",
    "mask",
    "advance",
)


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = open_library("kernels")
    except OSError as error:
        message = f"jaxir runs on plain XLA, which is several times slower on a CPU, because {error}"
        warnings.warn(message, JaxirWarning, stacklevel=2)
        return None
    library.jaxir_instruction_set.restype = ctypes.c_char_p
    library.jaxir_configure(0, host.thread_count())
    for name in HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxir_{name}"))
        jax.ffi.register_ffi_target(f"jaxir_{name}", handler, platform="cpu")
    return library


def _find(name: str) -> Path | None:
    """Beside this file or, as an editable install leaves this file in the checkout, where pip put it."""
    path = Path(__file__).with_name(f"lib{name}.so")
    if not path.is_file():
        with suppress(metadata.PackageNotFoundError):
            path = Path(str(metadata.distribution("jaxir").locate_file(f"jaxir/ops/native/{path.name}")))
    return path if path.is_file() else None


def open_library(name: str) -> ctypes.CDLL:
    """One of those that the install builds."""
    if not (path := _find(name)):
        raise OSError("its kernels were not built. Reinstall it with GCC or Clang present")
    library = ctypes.CDLL(str(path))
    library.jaxir_jaxlib_version.restype = ctypes.c_char_p
    built = library.jaxir_jaxlib_version().decode()
    if tuple(map(int, built.split(".")[:3])) > jaxlib.version.__version_info__:
        raise OSError(f"its kernels need jaxlib {built} or later. Upgrade jaxlib, or reinstall jaxir")
    return library


def available() -> bool:
    """Whether the kernels can run. The first call warns when they cannot."""
    return _library() is not None


def instruction_sets() -> list[str]:
    """The kernel sets that this processor can run, best first. The first is in use unless `use` is called."""
    if not (library := _library()):
        return []
    names = itertools.takewhile(bool, map(library.jaxir_instruction_set, itertools.count()))
    return [name.decode() for name in names]


def use(instruction_set: str) -> None:
    """Switch the whole process to one of `instruction_sets()`."""
    if library := _library():
        library.jaxir_configure(instruction_sets().index(instruction_set), host.thread_count())


def call(name: str, results: Any, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
    """A handler as a function of its operands and, by keyword, its attributes."""
    return jax.ffi.ffi_call(f"jaxir_{name}", results, vmap_method="sequential", input_output_aliases=aliases)
