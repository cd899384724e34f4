"""Finds what the tests borrow from outside the project, and skips a test when it is not there."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"


def shared(relative):
    """A file or folder of the public test data that lies beside the checkout."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"the public test data {relative} is not beside the checkout")
    return path


def reference(module):
    """Import torch, transformers or another reference. With JAXIR_TEST_REFERENCES=1 it has to be there."""
    if os.environ.get("JAXIR_TEST_REFERENCES") == "1":
        return __import__(module)
    return pytest.importorskip(module, reason=f"needs {module}: run `make references`")


def hub_folder(name):
    """A model from Hugging Face, downloaded on first use."""
    from huggingface_hub import snapshot_download

    reference("transformers")
    wanted = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
