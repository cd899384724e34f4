"""The CPU back end: each op's operands, as its C++ handler takes them."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxir.ops import codebooks, native
from jaxir.ops.attention import Cells, Keys, Outputs, Queries, Scoring, Table, Values
from jaxir.ops.backend import Backend, Kernels
from jaxir.ops.cache import CACHE_FORMATS, Pool
from jaxir.ops.conv2d import Grid, Window
from jaxir.ops.dense_attention import Sources
from jaxir.ops.fold import Arrays, Result, States
from jaxir.ops.formats import FORMATS, CodebookFormat, Format
from jaxir.ops.fused import Gated, Normed, Products, Rows
from jaxir.ops.grammar import STATE_SIZE, Tables
from jaxir.ops.grammar.masks import Mask
from jaxir.ops.grammar.walk import State
from jaxir.ops.low_rank import Adapted
from jaxir.ops.packed import Index, Stack, Tiled
from jaxir.ops.rope import Frequencies


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _linear(
    rows: Rows | Normed | Gated,
    stacks: tuple[Stack, ...],
    member: Index,
    choice: Int[Array, " rows"],
    residual: Float[Array, "rows _"] | None = None,
    adapted: Adapted | None = None,
    *,
    backend: Backend,
) -> Products:
    x = rows.x if isinstance(rows, Normed | Gated) else rows
    gain, eps = (rows.gains[rows.member], rows.eps) if isinstance(rows, Normed) else (None, None)
    fused = gain, eps, rows.up if isinstance(rows, Gated) else None, residual
    extras = [operand for operand in fused if operand is not None]
    nothing = jnp.zeros(0, jnp.float32)
    if scaled := any(stack.scales is not None for stack in stacks):
        extras += [nothing if stack.scales is None else stack.scales for stack in stacks]
    if adapted:
        extras += [
            adapted.adapter.astype(jnp.int32),
            *(a for each in adapted.factors for a in each or (nothing, nothing)),
        ]
    parts, attributes = _parts(stacks)
    flags = [*(operand is not None for operand in fused), scaled]
    return tuple(
        native.call("linear", [_floats(len(x), stack.shape[1]) for stack in stacks])(
            x,
            choice.astype(jnp.int32),
            jnp.int32(member),
            *parts,
            *extras,
            **attributes,
            int8=backend.activations == "int8",
            fused=np.int32(sum(flag << bit for bit, flag in enumerate(flags))),
        )
    )


def _transposed(
    y: Float[Array, "rows outputs"],
    stack: Stack,
    member: Index,
    choice: Int[Array, " rows"],
    backend: Backend,
) -> Rows:
    parts, attributes = _parts((stack,))
    call = native.call("transposed", _floats(len(y), stack.shape[2]))
    return call(
        stack.scaled(y, member, choice), choice.astype(jnp.int32), jnp.int32(member), *parts, **attributes
    )


def _parts(stacks: tuple[Stack, ...]) -> tuple[list[Array | np.ndarray], dict[str, np.ndarray]]:
    """The tiles and the code book of each part, and the attributes that describe them."""
    parts: list[Tiled] = []
    places = []
    for stack in stacks:
        places += [(len(parts) + part, index) for part, index in stack.places]
        parts += [part for part in stack.parts if isinstance(part, Tiled)]
    formats = np.array([list(FORMATS).index(part.format.name) for part in parts], np.int32)
    operands = [each for part in parts for each in (part.tiles, _codebook(part.format))]
    return operands, {"formats": formats, "places": np.array(places, np.int32).ravel()}


@cache
def _codebook(format: Format) -> UInt8[np.ndarray, " bytes"]:
    """The `Codebook` of ops.h, or nothing."""
    if not isinstance(format, CodebookFormat):
        return np.zeros(0, np.uint8)
    levels = (np.array(format.levels) + format.zero).astype(np.uint8)
    entries = codebooks.packed(format.name)
    folded = np.resize((entries | entries >> 16 << 16 // format.entry).astype(np.uint16), 512)
    return np.concatenate([folded.view(np.uint8), levels, entries.view(np.uint8)])


def _conv2d(
    x: Grid,
    filters: Stack,
    member: Index,
    bias: Float[Array, " outputs"],
    residual: Float[Array, "room outputs"] | None,
    window: Window,
    relu: bool,
    backend: Backend,
) -> Float[Array, "room outputs"]:
    (part,) = filters.parts
    assert isinstance(part, Tiled)
    assert filters.scales is None
    operands = (*x, part.tiles, _codebook(part.format), jnp.int32(member), bias)
    residuals, aliases = ((), None) if residual is None else ((residual,), {len(operands): 0})
    return native.call("conv2d", _floats(window.room(x), len(bias)), aliases)(
        *operands,
        *residuals,
        format=np.int32(list(FORMATS).index(part.format.name)),
        side=np.int32(window.side),
        stride=np.int32(window.stride),
        relu=relu,
        int8=backend.activations == "int8",
    )


def _norm(
    x: Float[Array, "rows width"],
    gain: Float[Array, " group"],
    bias: Float[Array, " group"] | None,
    eps: Float[Array, ""],
) -> Float[Array, "rows width"]:
    return native.call("norm", _floats(*x.shape))(x, eps, gain, *(() if bias is None else (bias,)))


def _rope(
    q: Queries,
    k: Keys,
    positions: Int[Array, " rows"],
    frequencies: Frequencies,
    magnitude: Float[Array, ""],
    interleaved: bool,
) -> tuple[Queries, Keys]:
    call = native.call("rope", (_floats(*q.shape), _floats(*k.shape)))
    q, k = call(q, k, positions, frequencies, magnitude, interleaved=interleaved)
    return q, k


def _attention(
    q: Queries,
    k: Keys,
    v: Values,
    pool: Pool,
    layer: Index,
    table: Table,
    cells: Cells,
    scoring: Scoring,
    extras: None,
    chunk: int,
    backend: Backend,
) -> tuple[Outputs, Pool]:
    arrays, structure = jax.tree.flatten(pool)
    chunks = jnp.zeros(0, jnp.int32) if cells.chunks is None else cells.chunks.astype(jnp.int32)
    operands = (
        q,
        k,
        v,
        jnp.stack(cells.by_row()[:5]).astype(jnp.int32),
        table,
        layer,
        *_numbers(scoring),
        chunks,
    )
    results = [_floats(*q.shape[:2], v.shape[2])]
    results += [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays if len(k)]
    aliases = {len(operands) + i: 1 + i for i in range(len(results) - 1)}
    out, *stored = native.call("attention", results, aliases)(
        *operands, *arrays, format=np.int32(list(CACHE_FORMATS).index(pool.format)), chunk=np.int32(chunk)
    )
    return out, jax.tree.unflatten(structure, stored or arrays)


def _attention_gradient(
    slopes: Float[Array, "groups span heads value_dim"],
    q: Float[Array, "groups span heads key_dim"],
    cells: Cells,
    sources: Sources,
    scoring: Scoring,
    backend: Backend,
) -> tuple[Array, Array, Array]:
    call = native.call("attention_gradient", [_floats(*each.shape) for each in (q, q, slopes)])
    seen = jnp.stack([cells.own, cells.first, cells.prefix]).astype(jnp.int32)
    by_q, *shares = call(q, sources.k, sources.v, slopes, seen, *_numbers(scoring))
    by_k, by_v = (each.reshape(*sources.k.shape[:3], -1, each.shape[3]).sum(3) for each in shares)
    return by_q, by_k, by_v


def _numbers(scoring: Scoring) -> tuple[Float[Array, "2"], Float[Array, " _"]]:
    numbers = jnp.asarray([scoring.scale, 0 if scoring.softcap is None else scoring.softcap], jnp.float32)
    return numbers, jnp.zeros(0, jnp.float32) if scoring.sink_logits is None else scoring.sink_logits


def _fold(
    handler: str,
    states: States,
    layer: Index,
    sequence: Int[Array, " rows"],
    rows: Arrays,
    weights: Arrays,
    store: bool,
    backend: Backend,
) -> Result:
    results = [_floats(*rows[0].shape), _floats(*states.shape)]
    call = native.call(handler, results, {0: 1}) if store else native.call(handler, results[:1])
    out, *updated = call(states, layer, sequence, *jax.tree.leaves(rows), *weights)
    return updated[0] if store else states, out


def _mask(tables: Tables, state: State, backend: Backend) -> Mask:
    result = jax.ShapeDtypeStruct((len(state), len(tables.tokens.kinds)), jnp.bool_)
    return native.call("mask", result)(state.reshape(len(state), STATE_SIZE), *jax.tree.leaves(tables))


def _advance(tables: Tables, state: State, tokens: Int[Array, " batch"], backend: Backend) -> State:
    result = jax.ShapeDtypeStruct((len(tokens), STATE_SIZE), jnp.int32)
    operands = state.reshape(result.shape), tokens.astype(jnp.int32), *jax.tree.leaves(tables)
    return native.call("advance", result)(*operands)


CPU = Backend(
    "cpu",
    Tiled,
    Kernels(
        linear=_linear,
        adapted_linear=_linear,
        transposed=_transposed,
        conv2d=_conv2d,
        norm=_norm,
        rope=_rope,
        attention=_attention,
        attention_gradient=_attention_gradient,
        convolution=partial(_fold, "convolution"),
        delta_rule=partial(_fold, "delta_rule"),
        mask=_mask,
        advance=_advance,
    ),
    batch_invariant=True,
    activations="int8",
)
