"""Installs the project as users do, into fresh environments, and runs it outside the checkout."""

import os
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support.data import ROOT

pytestmark = pytest.mark.slow


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done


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


def test_a_wheel(tmp_path, tiny_file, answer):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"jaxir"}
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
