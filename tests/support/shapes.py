"""Checks the ops' shape annotations at run time."""

import sys
from contextlib import nullcontext

from beartype import beartype
from jaxtyping import install_import_hook


def checked(package):
    """A block in which to import the package. jaxtyping's hook fails on Python 3.15's importlib."""
    if sys.version_info >= (3, 15):
        return nullcontext()
    return install_import_hook(package, f"{__name__}.check_functions")


def check_functions(function):
    """Not constructors: JAX rebuilds pytrees around placeholders and slices."""
    is_constructor = function.__name__ == "__init__" or function.__name__[0].isupper()
    return function if is_constructor else beartype(function)
