"""Runs each kernel test on every instruction set: natively, under sanitizers, and under emulation."""

import functools
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxir.ops import native
from tests.support.data import ROOT

FOREIGN, FOREIGN_SETS = (
    ("aarch64", ["neon_i8mm", "neon_dot", "neon"]) if platform.machine() == "x86_64" else ("x86_64", ["avx2"])
)
BUILDS = {
    "address": ["-DCMAKE_CXX_FLAGS=-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"],
    "emulated": [
        "-DCMAKE_SYSTEM_NAME=Linux",
        f"-DCMAKE_SYSTEM_PROCESSOR={FOREIGN}",
        f"-DCMAKE_CXX_COMPILER={FOREIGN}-linux-gnu-g++",
    ],
}
TYPE_CODES = {"bool": 1, "int32": 4, "uint8": 6, "uint16": 7, "float16": 10, "float32": 11}
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(driver CXX)
set(CMAKE_CXX_STANDARD 17)
add_subdirectory("{root}/ops/native" native EXCLUDE_FROM_ALL)
add_executable(driver "{root}/tests/ops/driver.cc")
target_include_directories(driver SYSTEM PRIVATE "{root}/ops/native" "{headers}")
target_compile_definitions(driver PRIVATE JAXLIB_VERSION="")
target_link_libraries(driver core)
"""
KERNELS = [
    *(pytest.param((None, name), id=name) for name in native.instruction_sets()),
    *(
        pytest.param(("address", n), id=f"asan-{n}", marks=pytest.mark.slow)
        for n in native.instruction_sets()
    ),
    *(pytest.param(("emulated", n), id=f"qemu-{n}", marks=pytest.mark.slow) for n in FOREIGN_SETS),
]


@pytest.fixture(scope="session")
def driver_command(tmp_path_factory):
    @functools.cache
    def build(kind):
        needed = ["cmake", f"{FOREIGN}-linux-gnu-g++", f"qemu-{FOREIGN}"] if kind == "emulated" else ["cmake"]
        if missing := [tool for tool in needed if not shutil.which(tool)]:
            pytest.skip(f"needs {' and '.join(missing)}")
        folder = tmp_path_factory.mktemp(kind)
        (folder / "CMakeLists.txt").write_text(PROJECT.format(root=ROOT, headers=jax.ffi.include_dir()))
        configure = ["cmake", folder, f"-DPython_EXECUTABLE={sys.executable}", *BUILDS[kind]]
        for command in (configure, ["cmake", "--build", ".", "--parallel", "2"]):
            subprocess.run(command, cwd=folder, check=True)
        emulator = [f"qemu-{FOREIGN}", "-cpu", "max", "-L", Path(f"/usr/{FOREIGN}-linux-gnu")]
        return [*(emulator if kind == "emulated" else []), folder / "driver"]

    return build


@pytest.fixture(params=KERNELS)
def kernels(request, driver_command, monkeypatch):
    build, instruction_set = request.param
    if build:
        monkeypatch.setattr(
            native, "call", functools.partial(_call, [*driver_command(build), instruction_set])
        )
    else:
        native.use(instruction_set)
    yield
    native.use(native.instruction_sets()[0])


def _call(command, name, results, aliases=None):
    """`native.call`, through the driver. Only for operands that are not being traced."""
    shapes, structure = jax.tree.flatten(results)

    def run(*operands, **attributes):
        outputs = [np.full(each.shape, 7, each.dtype) for each in shapes]
        for operand, result in (aliases or {}).items():
            outputs[result] = operands[operand]
        arrays = [
            *map(np.asarray, (*operands, *outputs)),
            *(np.array(a, np.int32) for a in attributes.values()),
        ]
        lines = (" ".join(map(str, (TYPE_CODES[a.dtype.name], a.nbytes, a.ndim, *a.shape))) for a in arrays)
        data = b"".join(f"{line}\n".encode() + a.tobytes() for line, a in zip(lines, arrays, strict=True))
        done = subprocess.run(
            [*command, name, str(len(operands)), str(len(shapes))], input=data, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        parts = np.split(
            np.frombuffer(done.stdout, np.uint8), np.cumsum([each.nbytes for each in outputs])[:-1]
        )
        values = [jnp.asarray(p.view(s.dtype).reshape(s.shape)) for p, s in zip(parts, shapes, strict=True)]
        return jax.tree.unflatten(structure, values)

    return run
