"""Installs the project as users do, into fresh environments, and runs it outside the checkout."""

import ctypes
import os
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support.data import ROOT

pytestmark = pytest.mark.slow

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PYTHONS = list(SpecifierSet(PYPROJECT["project"]["requires-python"]).filter(f"3.{n}" for n in range(30)))


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done


def required(lines, python):
    """The requirements that hold for a Python. pip would read their markers for the one that runs it."""
    return [
        f"{each.name}{each.specifier}"
        for each in map(Requirement, lines)
        if not each.marker or each.marker.evaluate({"python_version": python})
    ]


def install_and_answer(folder, requirement, model, **variables):
    venv.create(folder / "env", with_pip=True)
    run(folder / "env/bin/pip", "install", requirement, cwd=folder, **variables)
    return run(
        folder / "env/bin/jaxir", "run", "hello", "-m", model, "-n", 8, "--precision", "exact", cwd=folder
    )


@pytest.fixture(scope="module")
def answer(tiny_file):
    return run(
        sys.executable,
        "-m",
        "jaxir",
        "run",
        "hello",
        "-m",
        tiny_file,
        "-n",
        8,
        "--precision",
        "exact",
        cwd=ROOT,
    ).stdout


def test_the_readme_names_the_pythons_that_are_allowed():
    assert f"Python {PYTHONS[0]} to {PYTHONS[-1]}" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("python", PYTHONS)
def test_each_python_has_wheels_for_the_build_and_to_run_on_its_jaxlib(tmp_path, python):
    build = required(PYPROJECT["build-system"]["requires"], python)
    assert any(each.startswith("jaxlib==") for each in build)
    wanted = build + required(PYPROJECT["project"]["dependencies"], python)
    options = ["--dry-run", "--target", "none", "--only-binary", ":all:", "--python-version", python]
    run(sys.executable, "-m", "pip", "install", *options, *wanted, cwd=tmp_path)


def test_a_wheel(tmp_path, tiny_file, answer):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"jaxir"}
    compiled_at_run_time = [*ROOT.glob("ops/cuda/[ke]*/*"), ROOT / "ops/grammar/automaton.h"]
    assert {f"jaxir/{path.relative_to(ROOT)}" for path in compiled_at_run_time} <= {*names}
    assert "jaxir/ops/native/liblauncher.so" in names
    kernels = ctypes.CDLL(
        zipfile.ZipFile(wheel).extract("jaxir/ops/native/libkernels.so", tmp_path / "wheel")
    )
    kernels.jaxir_jaxlib_version.restype = ctypes.c_char_p
    build = required(PYPROJECT["build-system"]["requires"], "{}.{}".format(*sys.version_info))
    assert f"jaxlib=={kernels.jaxir_jaxlib_version().decode()}" in build
    done = install_and_answer(tmp_path, wheel, tiny_file)
    assert done.stdout == answer
    assert b"plain XLA" not in done.stderr


def test_a_git_url(tmp_path, tiny_file, answer):
    done = install_and_answer(tmp_path, f"git+file://{ROOT}", tiny_file)
    assert done.stdout == answer
    assert b"plain XLA" not in done.stderr


def test_without_a_compiler(tmp_path, tiny_file, answer):
    done = install_and_answer(tmp_path, ROOT, tiny_file, CXX="/no/compiler", CC="/no/compiler")
    assert done.stdout == answer
    assert done.stderr.count(b"plain XLA") == 1
