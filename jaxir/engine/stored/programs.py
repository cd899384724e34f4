"""Keeps programs between processes, both as they were traced and as they were compiled.

JAX finds a compiled program by its StableHLO, so its cache alone would leave every start to trace and lower.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial, wraps
from importlib import metadata
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import jax
import psutil
from jax._src import compilation_cache

from jaxir.engine.stored.folder import Folder
from jaxir.engine.stored.outlines import Leaf, filled, outline
from jaxir.ops import native
from jaxir.trace.model import Model

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = "jax", "jaxlib", "numpy", "ml_dtypes", "gguf"  # whose code or tables end up in a program
_CLOCK_ERROR_SECONDS = 2  # in when a process is said to have started
_WAIVED = [  # they guard against what the key rules out: another jaxir, and another platform
    jax.export.DisabledSafetyCheck.platform(),
    *(jax.export.DisabledSafetyCheck.custom_call(f"jaxir_{name}") for name in native.HANDLERS),
]

_folder: Folder | None = None


def keep_programs(path: Path) -> None:
    """From now on, in this folder. It changes JAX's settings, and so is for whoever owns the process.

    Compiled programs stay in JAX's own cache if it was given one.
    """
    global _folder
    _folder = Folder(path)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(path))
        # JAX's own files are written in place, may have no checksum, and are never replaced once damaged.
        compilation_cache._cache = _folder  # type: ignore[assignment]


def stored(program: Callable[P, T]) -> Callable[P, T]:
    """For a function under `jit`: where programs are kept, it is traced once for all processes.

    Its first argument is a `Model` or a list of them. It may depend only on its arguments and jaxir's source.
    """

    @wraps(program)
    def wrapper(models: Any, *arguments: Any, **keywords: Any) -> T:
        first = models[0] if isinstance(models, list) else models
        if _folder is None or first.backend.name != "cpu" or _source_has_changed():
            return program(models, *arguments, **keywords)
        # No program reads a lexicon. Taking it away makes sure of that, and spares hashing it.
        models = jax.tree.map(partial(replace, lexicon=None), models, is_leaf=lambda m: isinstance(m, Model))
        return _call(_folder, program, (models, *arguments), keywords)

    return cast("Callable[P, T]", wrapper)


def _call(folder: Folder, program: Callable[..., T], arguments: Any, keywords: Any) -> T:
    leaves, tree = jax.tree.flatten((arguments, keywords))
    arrays = [each for each in leaves if isinstance(each, jax.Array)]  # the others are static

    def with_arrays(values: Iterable[Any]) -> Any:
        rest = iter(values)
        return jax.tree.unflatten(
            tree, [next(rest) if isinstance(each, jax.Array) else each for each in leaves]
        )

    def of_arrays(*arrays: jax.Array) -> T:
        arguments, keywords = with_arrays(arrays)
        return program(*arguments, **keywords)

    types = [(each.shape, each.dtype.name, each.weak_type) for each in map(jax.typeof, arrays)]
    inputs = json.dumps([_software(), repr(jax.config.values), outline([program, with_arrays(types)])])
    key = f"traced_{program.__name__}-{hashlib.sha256(inputs.encode()).hexdigest()}"
    if (data := folder.get(key)) is None:
        folder.put(key, data := _exported(of_arrays, arrays))
    results, _, serialised = data.partition(b"\n")
    # Told that it is for the CPU, JAX would take 0.2 s to import SciPy for LAPACK, which no program uses.
    exported = replace(jax.export.deserialize(bytearray(serialised)), platforms=("any",))
    return filled(json.loads(results), exported.call(*arrays))


def _exported(function: Callable[..., Any], arrays: Sequence[jax.Array]) -> bytes:
    """A line with the outline of its results, and then the function from arrays to their leaves."""
    outlines = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(function(*arrays))
        outlines.append(outline(jax.tree.unflatten(tree, map(Leaf, range(len(leaves))))))
        return leaves

    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in map(jax.typeof, arrays)]
    exported = jax.export.export(jax.jit(flat), platforms=["cpu"], disabled_checks=_WAIVED)(*shapes)
    return json.dumps(outlines[0]).encode() + b"\n" + exported.serialize()


@cache
def _software() -> list[str]:
    sources = [hashlib.sha256(path.read_bytes()).hexdigest() for path in _sources()]
    return [sys.version, os.environ.get("XLA_FLAGS", ""), *map(metadata.version, _LIBRARIES), *sources]


@cache
def _sources() -> list[Path]:
    found = os.walk(_PACKAGE, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in found for name in names if name.endswith(".py"))


def _source_has_changed() -> bool:
    """After an edit or an upgrade, the files no longer say what this process runs."""
    start = psutil.Process().create_time() - _CLOCK_ERROR_SECONDS
    try:
        return not _sources() or any(path.stat().st_ctime > start for path in _sources())
    except OSError:
        return True
