"""Compares each CUDA kernel with its definition on a device, before any model relies on it there."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32, Int32

from jaxir.errors import JaxirError
from jaxir.files import replacing
from jaxir.ops import grammar, sampling
from jaxir.ops.attention import Cells, attention
from jaxir.ops.backend import XLA, Backend
from jaxir.ops.cache import CACHE_FORMATS, PAGE, Pool
from jaxir.ops.convolution import convolve
from jaxir.ops.cuda import compiler
from jaxir.ops.cuda.backend import CUDA
from jaxir.ops.cuda.linear import MOST_ROWS
from jaxir.ops.delta_rule import Terms, delta_rule
from jaxir.ops.formats import FORMATS, Format
from jaxir.ops.fused import Gated, Normed, fused_linear
from jaxir.ops.packed import Planar, Stack
from jaxir.ops.rope import rope
from jaxir.progress import track
from jaxir.schema import Grammar, Vocabulary

Case = tuple[str, Callable[..., Any], tuple[Any, ...]]
"""What is checked, a function of some operands and a `backend`, and those operands."""

_TOLERANCE = 0.03  # of the largest value: above what bf16 loses, and far below any misplaced element
_COLUMNS = 512


@functools.cache
def fault_on(device: jax.Device) -> str | None:
    """Why the kernels cannot be used there, if so. A pass is kept, by software and kind of device."""
    try:
        capability = round(10 * float(device.compute_capability))
        if capability < compiler.OLDEST_CAPABILITY:
            return f"they need compute capability 8.0, and a {device.device_kind} has {capability / 10}"
        software = jax.__version__, device.client.platform_version, compiler.nvrtc_version()
        passed = compiler.cache_path("passed", device.device_kind, software)
        if not passed.is_file():
            with jax.default_device(device):
                compare(list(cases()))
            with suppress(JaxirError), replacing(passed) as temporary:
                temporary.touch()
    except Exception as error:  # whatever a compiler, a driver or XLA raises
        return str(error)
    return None


def compare(cases: list[Case]) -> None:
    for name, function, operands in track(cases, "Checking the CUDA kernels", len(cases)):
        results = (jax.jit(partial(function, backend=backend))(*operands) for backend in (CUDA, XLA))
        for got, expected in zip(*map(jax.tree.leaves, jax.device_get(list(results))), strict=True):
            slack = _TOLERANCE * np.abs(expected).max() if expected.dtype == np.float32 else 0
            if not np.allclose(got, expected, rtol=0, atol=slack):
                raise JaxirError(f"the kernel for {name} disagrees with its definition")


def cases() -> Iterator[Case]:
    yield from _products()
    for format in CACHE_FORMATS:
        yield _attention(format, groups=1, span=40)
    yield _attention("bf16", groups=2, span=1)

    turn = partial(rope, magnitude=1.5, interleaved=False)
    yield "RoPE", turn, (_normal(3, 2, 16), _normal(3, 1, 16), _ints(0, 5, 900), _normal(1, 6))
    sequence = _ints(1, -1, 0, 1)
    yield "convolutions", convolve, (_normal(2, 2, 3, 70), 1, sequence, _normal(4, 70), _normal(70 * 4))
    yield (
        "the delta rule",
        delta_rule,
        (_normal(2, 2, 3, 20, 20), 1, sequence, Terms(*_normal(6, 4, 3, 20) / 4)),
    )
    tables = Vocabulary([bytes([byte]) for byte in range(128)], [], [0], 128).stack(
        [Grammar.from_schema({"properties": {"a": True, "b": True}, "additionalProperties": False}), None]
    )
    tokens = np.stack([_ints(*b'{"a":[],"')] * 2, 1)
    yield "grammars", _walk, (tables, grammar.initial_state(2), tokens)
    yield "sampling", _search, (-np.abs(_normal(2, 3000)), _ints(1, 300))


def _products() -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def case(name: str, rows: Any, stacks: list[Stack], choice: Any) -> Case:
        residual = _normal(len(choice), stacks[0].shape[1])
        return name, _multiply, (rows, tuple(stacks), _ints(*choice), residual)

    def mixed(choices: int) -> list[Stack]:
        return [_stack(rng, choices, FORMATS["Q4_K"], FORMATS["Q6_K"])]

    normed = Normed(_normal(1, _COLUMNS), _normal(2, _COLUMNS), 1, np.float32(1e-5))  # type: ignore[arg-type]
    stacks = [_stack(rng, 1, each) for each in FORMATS.values()]
    for first in range(0, len(stacks), 3):  # one kernel for them all would take longer to compile
        yield case("the product of one row", normed, stacks[first : first + 3], [0])
    yield case("the product of many rows", _normal(70, _COLUMNS), mixed(1), np.zeros(70))
    yield case("experts", Gated(*_normal(2, 12, _COLUMNS)), mixed(3), np.arange(12) % 4 - 1)
    yield case("widening", _normal(MOST_ROWS + 1, _COLUMNS), mixed(1), np.zeros(MOST_ROWS + 1))


def _multiply(rows: Any, stacks: tuple[Stack, ...], choice: Any, residual: Any, backend: Backend) -> Any:
    return fused_linear(rows, stacks, len(stacks[0].places) - 1, choice, backend, residual)


def _stack(rng: np.random.Generator, choices: int, *formats: Format) -> Stack:
    """Of random matrices, one in each format."""

    def part(format: Format) -> Planar:
        fields = {}
        for name, (dtype, size, _) in format.fields.items():
            shape = 1, choices, 40, _COLUMNS // format.block * size
            if name == "exponent":
                fields[name] = rng.integers(120, 128, shape, dtype)
            elif dtype.itemsize == 1:
                fields[name] = rng.integers(0, 256, shape, np.uint8).view(dtype)
            else:
                fields[name] = (
                    rng.normal(size=shape).astype(jnp.bfloat16 if dtype == np.uint16 else dtype).view(dtype)
                )
        return Planar(jax.device_put(fields), format)

    places = tuple((number, 0) for number in range(len(formats)))
    return Stack(tuple(map(part, formats)), places, (choices, 40, _COLUMNS))


def _attention(format: str, groups: int, span: int) -> Case:
    """At the end of sequences that are long enough to be split."""
    pages, rows = 9, groups * span
    own = jnp.tile(jnp.arange(pages * PAGE - span, pages * PAGE) - 3, (groups, 1))
    cells = Cells.causal(jnp.arange(groups), own)._replace(first=0 * own + 9, prefix=0 * own + 2)
    table = np.arange(groups * pages, dtype=np.int32)[::-1].reshape(groups, pages)

    def attend(q: Any, new: Any, past: Any, table: Any, cells: Cells, backend: Backend) -> Any:
        pool = Pool.holding(past[0], past[1], format)
        return attention(q, new[0], new[1], pool, 1, table, cells, 0.1, 30.0, None, backend, q[0, :, 0])[0]

    operands = _normal(rows, 4, 64), _normal(2, rows, 2, 64), _normal(2, 2, groups * pages, PAGE, 2, 64)
    return f"attention over a cache in {format}", attend, (*operands, table, cells)


def _walk(tables: grammar.Tables, state: Any, tokens: Any, backend: Backend) -> Any:
    state, _ = jax.lax.scan(
        lambda old, ids: (grammar.advance(tables, old, ids, backend), None), state, tokens
    )
    return state, grammar.mask(tables, state, backend)


def _search(scores: Any, needed: Any, backend: Backend) -> Any:
    return sampling.cut(scores, None, needed, needed > 0, backend), sampling.logprobs(scores, needed, backend)


def _normal(*shape: int) -> Float32[np.ndarray, "*shape"]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _ints(*values: int) -> Int32[np.ndarray, " count"]:
    return np.array(values, np.int32)
