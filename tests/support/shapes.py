"""Checks the ops' shape annotations at run time."""

from beartype import beartype


def check_functions(function):
    """Not constructors: JAX rebuilds pytrees around placeholders and slices."""
    is_constructor = function.__name__ == "__init__" or function.__name__[0].isupper()
    return function if is_constructor else beartype(function)
