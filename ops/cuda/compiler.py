"""Compiles a kernel's entry point, for a GPU or the emulator, and keeps the result in the cache folder."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from jaxir import host
from jaxir.errors import JaxirError
from jaxir.files import replacing

OLDEST_CAPABILITY = 80

_RESIDENT_THREADS = 512  # which leaves each 128 registers
_NVRTC = "nvidia-cuda-nvrtc"
_FOLDER = Path(__file__).resolve().parent
_KERNELS, _EMULATOR = _FOLDER / "kernels", _FOLDER / "emulator"
_HOST_OPTIONS = "-std=c++20 -O2 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -w"
_EXPORT = 'extern "C" __global__ void emulated(void** given) { emulator::call(kernel, given); }\n'


class Build(NamedTuple):
    cubin: bytes
    registers: int
    spilled_bytes: int


def for_gpu(source: str, capability: int) -> bytes:
    """A cubin. One that is damaged in the cache, or cannot be kept there, is compiled again."""
    path = cache_path("cubin", source, capability, nvrtc_version())
    try:
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    except OSError:
        pass
    cubin = build(source, capability).cubin
    with suppress(JaxirError), replacing(path) as temporary:
        temporary.write_bytes(hashlib.sha256(cubin).digest() + cubin)
    return cubin


def build(source: str, capability: int) -> Build:
    """With the most `RESIDENT` blocks on a multiprocessor that leave a thread the registers that it needs."""
    threads = _figure(r"__launch_bounds__\((\d+)", source)
    for resident in range(max(_RESIDENT_THREADS // max(threads, 128), 1), 0, -1):
        if not (built := _run_nvrtc(source, capability, resident)).spilled_bytes:
            break
    return built


def _figure(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)), default=0)


def _run_nvrtc(source: str, capability: int, resident: int) -> Build:
    library, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    options = [
        "-std=c++20",
        "-default-device",
        f"-arch=sm_{capability}",
        f"-I{_KERNELS}",
        "--ptxas-options=-v",
        "--no-cache",  # a hit in the driver's own would report no spills
    ]

    def result(name: str) -> bytes:
        getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        getattr(library, f"nvrtcGet{name}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    text = f'#define RESIDENT {resident}\n#include "device.cuh"\n{source}'.encode()
    library.nvrtcCreateProgram(ctypes.byref(program), text, b"kernel.cu", 0, None, None)
    try:
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        status = library.nvrtcCompileProgram(program, len(options), words)
        log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise JaxirError(f"NVRTC failed with status {status} for sm_{capability}: {log}")
        registers, spills = _figure(r"Used (\d+) registers", log), _figure(r"(\d+) bytes spill stores", log)
        return Build(result("CUBIN"), registers, spills)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def nvrtc_version() -> str:
    try:
        return metadata.version(_NVRTC)
    except metadata.PackageNotFoundError:
        raise JaxirError('NVRTC is missing: install jaxir with its "cuda" extra') from None


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    files = metadata.files(_NVRTC) or []
    # It opens its built-ins by name, and finds them only if they are loaded already.
    _, library = (
        ctypes.CDLL(str(next(each for each in files if each.name.startswith(name)).locate()))
        for name in ("libnvrtc-builtins.so", "libnvrtc.so")
    )
    return library


def for_emulator(source: str) -> Path:
    return _host_library(f'#include "emulator.h"\n{source}{_EXPORT}', str(emulator()))


def emulator() -> Path:
    return _host_library('#include "driver.cc"\n', "-ldl")


def _host_library(source: str, linked: str) -> Path:
    """`CXX` and `CXXFLAGS` apply as usual."""
    command = shlex.split(f"{os.environ.get('CXX', 'c++')} {_HOST_OPTIONS} {os.environ.get('CXXFLAGS', '')}")
    path = cache_path("so", source, command, linked, platform.machine())
    if not path.is_file():
        with replacing(path) as temporary:
            command += [
                f"-I{_KERNELS}",
                f"-I{_EMULATOR}",
                "-xc++",
                "-",
                "-xnone",
                linked,
                "-o",
                str(temporary),
            ]
            try:
                subprocess.run(command, input=source, capture_output=True, text=True, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                reason = getattr(error, "stderr", error)
                raise JaxirError(f"emulating a GPU needs GCC 12 or later, which failed: {reason}") from None
    return path


def cache_path(suffix: str, *inputs: object) -> Path:
    """The place for what follows from these inputs and the kernels' source."""
    name = hashlib.sha256(repr((_source_digest(), inputs)).encode()).hexdigest()[:32]
    return host.cache_folder().absolute() / "cuda" / f"{name}.{suffix}"


@functools.cache
def _source_digest() -> str:
    paths = [
        *_KERNELS.iterdir(),
        *_EMULATOR.iterdir(),
        *_FOLDER.glob("*.py"),
        _FOLDER.parent / "grammar/automaton.h",
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
