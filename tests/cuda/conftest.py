"""These tests run on JAX's default device: on a GPU if there is one, and otherwise on the emulator."""

import warnings

import pytest

from jaxir import JaxirWarning


@pytest.fixture(autouse=True)
def _never_fall_back():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jaxir runs on plain XLA", JaxirWarning)
        warnings.filterwarnings("ignore", "there is no GPU", JaxirWarning)
        yield
