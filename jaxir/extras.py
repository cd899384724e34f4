"""Imports what an extra installs, only when it is needed."""

from importlib import import_module
from types import ModuleType

from jaxir.errors import JaxirError


def from_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise JaxirError(f'this needs `pip install "jaxir[{extra}]"`: {error}') from None
