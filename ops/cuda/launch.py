"""Calls a kernel from a traced function: writes its entry point, and hands that to the one FFI handler."""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array

from jaxir.errors import JaxirError
from jaxir.ops import native
from jaxir.ops.backend import Backend, Kernel
from jaxir.ops.cuda import compiler

WARP = 32
ENOUGH_BLOCKS = 256
"""That a launch aims for, to give about two to each multiprocessor of a large GPU."""

_TYPES = {
    "float32": "float",
    "int32": "int",
    "uint32": "u32",
    "int8": "signed char",
    "uint8": "u8",
    "bool": "u8",
}
_TYPES |= dict.fromkeys(("uint16", "float16", "bfloat16"), "u16")
_Result = ctypes.POINTER(ctypes.c_char_p)
_Locate = ctypes.CFUNCTYPE(ctypes.c_bool, _Result)
_Compile = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_int, _Result)
_kept: list[object] = []  # what the handler has pointers to


@dataclass(eq=False)
class Out:
    """A buffer that a kernel writes. `launch` sets its value, in place if it has one already."""

    shape: tuple[int, ...]
    dtype: Any = np.float32
    value: Any = None

    @staticmethod
    def over(array: Array) -> "Out":
        return Out(array.shape, array.dtype, array)


def template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(str(int(a) if isinstance(a, bool) else a) for a in arguments)}>"


def launch(header: str, kernel: str, grid: tuple[int, ...], threads: int, /, **members: Any) -> None:
    """Run a struct of `kernels/{header}.cuh`, given its members in their order there.

    A member is an array, an `Out`, an integer, or a dict or list of members. None and empty arrays are null.
    """
    connect()
    buffers: dict[int, Any] = {}

    def spell(member: Any) -> str:
        if isinstance(member, dict):
            named = (f".{name} = {spell(each)}" for name, each in member.items())
            return f"{{{', '.join(named)}}}"
        if isinstance(member, list):
            return f"{{{', '.join(map(spell, member))}}}"
        if member is None or isinstance(member, int):
            return "{}" if member is None else str(int(member))
        if not math.prod(member.shape):
            return "{}"
        buffers.setdefault(id(member), member)
        return name_of(member)

    def name_of(buffer: Any) -> str:
        return f"b{list(buffers).index(id(buffer))}"

    def pointer(buffer: Any) -> str:
        return f"{_TYPES[np.dtype(buffer.dtype).name]}*"

    initialiser = spell(members)
    outs = [each for each in buffers.values() if isinstance(each, Out)]
    inputs = [each for each in buffers.values() if not isinstance(each, Out)]
    updated = [each for each in outs if each.value is not None]
    parameters = [
        *(f"const {pointer(each)} __restrict__ {name_of(each)}" for each in inputs),
        *(pointer(each) for each in updated),  # the same memory as their results
        *(f"{pointer(each)} {name_of(each)}" for each in outs),
    ]
    source = (
        f'#include "{header}.cuh"\nextern "C" __global__ void __launch_bounds__({threads}, RESIDENT) '
        f"kernel({', '.join(parameters)}) {{ {kernel}{initialiser}.run(); }}\n"
    )
    call = jax.ffi.ffi_call(
        "jaxir_launch",
        [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in outs],
        vmap_method="sequential",
        input_output_aliases={len(inputs) + i: outs.index(each) for i, each in enumerate(updated)},
    )
    results = call(
        # XLA fails to compile a call that takes a slice and, as a scalar, the index of that slice.
        *(each if each.ndim else each[None] for each in inputs),
        *(each.value for each in updated),
        name=kernel.partition("<")[0],
        source=source,
        grid=np.array([*grid, 1, 1][:3], np.int32),
        threads=np.int32(threads),
    )
    for out, result in zip(outs, results, strict=True):
        out.value = result


def replicated(kernel: Kernel) -> Kernel:
    """The kernel, which on a mesh every device runs on the whole of its operands."""

    @functools.wraps(kernel)
    def run(*operands: Any, backend: Backend, **static: Any) -> Any:
        local, whole = functools.partial(kernel, **static), PartitionSpec()
        if backend.mesh:
            return jax.shard_map(local, mesh=backend.mesh, in_specs=whole, out_specs=whole, check_vma=False)(
                *operands
            )
        return local(*operands)

    return run


@functools.cache
def connect() -> None:
    """Register the handler, for GPUs and the emulator. It compiles and opens nothing until it is called."""
    try:
        library = native.open_library("launcher")
    except OSError as error:
        raise JaxirError(f"the CUDA kernels cannot be launched, because {error}") from None
    library.jaxir_connect(False, _callback(_Locate, lambda: "libcuda.so.1"), _callback(_Compile, _for_gpu))
    library.jaxir_connect(True, _callback(_Locate, compiler.emulator), _callback(_Compile, _for_emulator))
    stages = {"initialize": library.jaxir_initialize, "execute": library.jaxir_launch}
    handlers = {stage: jax.ffi.pycapsule(handler) for stage, handler in stages.items()}
    jax.ffi.register_ffi_target("jaxir_launch", handlers, platform="CUDA")
    jax.ffi.register_ffi_target("jaxir_launch", jax.ffi.pycapsule(library.jaxir_emulate), platform="cpu")


def _for_gpu(source: bytes, capability: int) -> bytes:
    return compiler.for_gpu(source.decode(), capability)


def _for_emulator(source: bytes, _: int) -> os.PathLike[str]:
    return compiler.for_emulator(source.decode())


def _callback(prototype: Any, function: Callable[..., Any]) -> Any:
    """No exception can pass through C, so its message takes the place of the result."""

    def call(*arguments: Any) -> bool:
        try:
            answer, succeeded = function(*arguments[:-1]), True
        except Exception as error:
            answer, succeeded = str(error), False
        _kept.append(data := os.fsencode(answer))
        arguments[-1][0] = data
        return succeeded

    _kept.append(callback := prototype(call))
    return callback
