"""Attention within whole sequences, which needs no cache, and whose gradient holds few weights at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxir.ops.attention import Cells, Extras, Scoring, attention
from jaxir.ops.backend import Backend, with_gradient_of
from jaxir.ops.cache import Pool
from jaxir.ops.dense_attention import Outputs, Queries, Sources, dense_attention
from jaxir.ops.differentiation import instantiated, is_constant, linear_map

_BLOCK_ROWS = 128  # the queries whose weights the definition holds at a time
_SECTIONS = 4  # each skips the keys after its last query, and is compiled apart


def sequence_attention(
    q: Queries,
    cells: Cells,
    sources: Sources,
    scoring: Scoring,
    extras: Extras | None,
    chunk: int,
    scratch: Pool,
    backend: Backend,
) -> Outputs:
    """One sequence to a group. `scratch` is an empty pool of one layer, with an equal run of pages for each,
    on which a kernel gives the bits that it would with a cache."""
    cells = cells.by_row()
    if not backend.kernels.attention or extras is not None or backend.mesh:
        return _in_blocks(q, cells, sources, scoring, extras, chunk, backend)
    function = jax.custom_jvp(partial(_paged, chunk=chunk, backend=backend))

    def jvp(operands: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Outputs, Outputs]:
        return function(*operands), _tangent(operands[:4], tangents[:4], chunk, backend)

    function.defjvp(jvp, symbolic_zeros=True)
    return function(q, cells, sources, scoring, scratch)


def _tangent(operands: tuple[Any, ...], tangents: tuple[Any, ...], chunk: int, backend: Backend) -> Outputs:
    (q, cells, sources, _), kernel = operands, backend.kernels.attention_gradient
    definition = partial(_in_blocks, extras=None, chunk=chunk, backend=backend)
    if not kernel or cells.chunks is not None or sources.copy is not None or not is_constant(tangents[3]):
        return jax.jvp(definition, operands, instantiated(tangents))[1]
    shapes = [each.shape for each in (q, sources.k, sources.v)]

    def joined(*arrays: Array) -> Float[Array, "groups span _"]:
        return jnp.concatenate([each.reshape(*each.shape[:2], -1) for each in arrays], 2)

    def by_inputs(cells: Cells, sources: Sources, scoring: Scoring, q: Array, k: Array, v: Array) -> Outputs:
        return definition(q, cells, sources._replace(k=k, v=v), scoring)

    def forward(x: Array, q: Queries, cells: Cells, sources: Sources, scoring: Scoring) -> Outputs:
        parts = jnp.split(x, np.cumsum([heads * dim for _, _, heads, dim in shapes[:2]]), 2)
        slopes = tuple(map(jnp.reshape, parts, shapes))
        return jax.jvp(partial(by_inputs, cells, sources, scoring), (q, sources.k, sources.v), slopes)[1]

    def plain(y: Outputs, q: Queries, cells: Cells, sources: Sources, scoring: Scoring) -> Any:
        return jax.vjp(partial(by_inputs, cells, sources, scoring), q, sources.k, sources.v)[1](y)

    def backward(*operands: Any) -> Array:
        return joined(*with_gradient_of(plain, partial(kernel, backend=backend))(*operands))

    inputs = instantiated((tangents[0], tangents[2].k, tangents[2].v))
    return linear_map(forward, backward, joined(*inputs), *operands)


def _paged(
    q: Queries,
    cells: Cells,
    sources: Sources,
    scoring: Scoring,
    scratch: Pool,
    chunk: int,
    backend: Backend,
) -> Outputs:
    table = jnp.arange(scratch.keys.shape[1], dtype=jnp.int32).reshape(len(q), -1)
    rows, k, v = (each.reshape(-1, *each.shape[2:]) for each in (q, sources.k, sources.v))
    scale, softcap, sinks = scoring
    out, _ = attention(rows, k, v, scratch, 0, table, cells, scale, softcap, None, backend, sinks, chunk)
    return out.reshape(*q.shape[:3], -1)


def _in_blocks(
    q: Queries,
    cells: Cells,
    sources: Sources,
    scoring: Scoring,
    extras: Extras | None,
    chunk: int,
    backend: Backend,
) -> Outputs:
    groups, span = q.shape[:2]
    blocks = -(-span // _BLOCK_ROWS)
    size, each_section = -(-span // blocks), -(-blocks // _SECTIONS)

    def split(rows: Array) -> Array:
        padding = [(0, 0), (0, blocks * size - span), *[(0, 0)] * (rows.ndim - 2)]
        return jnp.pad(rows, padding).reshape(groups, blocks, size, *rows.shape[2:]).swapaxes(0, 1)

    @partial(jax.checkpoint, prevent_cse=False)
    def attend(seen: Sources, block: tuple[Queries, Int[Array, "groups span"], Cells]) -> Outputs:
        return dense_attention(*block, seen, scoring, extras, chunk, backend)

    positions = jnp.broadcast_to(jnp.arange(span)[None], (groups, span))
    queries, sections = jax.tree.map(split, (q, positions, cells)), []
    for start in range(0, blocks, each_section):
        section = jax.tree.map(lambda a, start=start: a[start : start + each_section], queries)
        seen = jax.tree.map(lambda a, end=(start + each_section) * size: a[:, :end], sources)
        sections.append(jax.lax.map(partial(attend, seen), section))
    out = jnp.concatenate(sections).swapaxes(0, 1)
    return out.reshape(groups, blocks * size, *out.shape[3:])[:, :span]
