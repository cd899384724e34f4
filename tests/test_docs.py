"""Runs the manual's examples."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import models
from tests.support.data import ROOT


def run_page(page, folder, substitutions=()):
    script = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    for old, new in substitutions:
        script = script.replace(old, new)
    (folder / "example.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_new_architecture_runs(tmp_path):
    tokens, shape = run_page("docs/ir.md", tmp_path).splitlines()
    assert re.fullmatch(r"\[(\d+, ){7}\d+\]", tokens)
    assert shape == "(3, 256)"


@pytest.mark.parametrize(
    "page",
    models.quick_and_slow(
        ["README.md", "docs/api.md", "docs/sessions.md", "docs/grammar.md", "docs/tools.md"], 1
    ),
)
def test_the_examples_run_on_a_tiny_model(tmp_path, page):
    model = models.write_llama(tmp_path / "model.gguf", metadata={"llama.context_length": 1024})
    assert run_page(page, tmp_path, [("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0", str(model))])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["docs/adapters.md", "docs/inside.md", "docs/scale.md", "docs/speculation.md"]
)
def test_the_examples_that_compile_more_run_too(tmp_path, page):
    test_the_examples_run_on_a_tiny_model(tmp_path, page)
