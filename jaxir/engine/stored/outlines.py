"""Values as JSON: a program's arguments, which name it, and the tree of its results."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from jaxir.ir import Document


class Leaf(NamedTuple):
    """Stands for an array, by its place among a tree's leaves."""

    place: int


def outline(value: Any) -> Any:
    """Values that `jit` tells apart have different outlines. Raises `TypeError` for a type that has none."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    kind = _name(type(value))
    match value:
        case np.integer():
            return int(value)
        case Document():
            return [kind, value._identity]
        case type() | FunctionType() if "<" not in _name(value):  # neither a lambda nor a closure
            return [kind, _name(value)]
        case partial():
            return [kind, outline([value.func, value.args, value.keywords])]
        case list() | tuple():
            return [kind, [outline(each) for each in value]]
        case Mapping():
            return [kind, [[outline(key), outline(each)] for key, each in value.items()]]
        case _ if dataclasses.is_dataclass(value):
            return [kind, [outline(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare]]
    raise TypeError(f"a stored program cannot depend on {value!r}")


def filled(outlined: Any, leaves: Sequence[Any]) -> Any:
    """The pytree that has this outline, with one of `leaves` for each `Leaf`."""
    if not isinstance(outlined, list):
        return outlined
    (module, name), members = outlined[0].split(":"), outlined[1]
    kind = getattr(sys.modules[module], name)
    if kind is Leaf:
        return leaves[members[0]]
    if kind is dict:
        return {key: filled(each, leaves) for key, each in members}
    values = [filled(each, leaves) for each in members]
    return kind(values) if kind in (list, tuple) else kind(*values)


def _name(named: type | FunctionType) -> str:
    return f"{named.__module__}:{named.__qualname__}"
