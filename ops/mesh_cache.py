"""The paged cache on a mesh: the tensor axis divides its heads, and the data axis its pages.

Any sequence may use any page. So each device attends for all rows over the pages that it has, and the results
are weighted by their share of the softmax. Queries and outputs pass between devices, and no page does.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from jaxir.ops.backend import Backend, Kernel
from jaxir.ops.cache import Pool
from jaxir.ops.mesh import DATA, TENSOR, along, own_index, placement

_WHOLE = PartitionSpec()


def pool_placement(pool: Pool, mesh: Mesh) -> Pool:
    """With a sharding in place of each array."""
    return jax.tree.map(lambda array: placement(mesh, *_axes(pool, mesh) if array.size else ()), pool)


def _axes(pool: Pool, mesh: Mesh) -> tuple[None, str | None, str | None]:
    """The mesh axes of its layers, pages and heads."""
    _, pages, heads = pool.keys.shape[:3]
    return None, along(mesh, DATA, pages), along(mesh, TENSOR, heads)


def divided(kernel: Kernel) -> Kernel:
    """An attention kernel that runs on each device's part of the pool.

    With `share=True`, `kernel` must pass over the table's negative entries, and give with its output the
    logarithm of each softmax's denominator.
    """

    def run(*operands: Any, chunk: int, backend: Backend) -> tuple[Array, Pool]:
        q, k, _, pool, _, _, _, scoring, extras = operands
        mesh = backend.mesh
        assert mesh
        _, pages, kv_heads = axes = _axes(pool, mesh)
        heads = kv_heads if k.shape[1] > 1 else along(mesh, TENSOR, q.shape[1])
        rows = pages and along(mesh, DATA, len(q))

        def local(q: Array, k: Array, v: Array, pool: Pool, layer: Array, table: Array, *rest: Any) -> Any:
            if not pages:
                return kernel(q, k, v, pool, layer, table, *rest, chunk=chunk, backend=backend)
            (cells, scoring, extras), table = rest, own_index(table, pool.keys.shape[1])
            rest = cells, scoring._replace(sink_logits=None), extras
            (out, log_total), pool = kernel(
                q, k, v, pool, layer, table, *rest, chunk=chunk, backend=backend, share=True
            )
            out = _weighted(out, log_total, scoring.sink_logits)
            return jax.lax.psum_scatter(out, DATA, tiled=True) if rows else jax.lax.psum(out, DATA), pool

        by_head, new, pools = PartitionSpec(None, heads), PartitionSpec(None, kv_heads), PartitionSpec(*axes)
        numbers = type(scoring)(_WHOLE, _WHOLE, PartitionSpec(heads))
        tables = extras and type(extras)(_WHOLE, _WHOLE, by_head, by_head, by_head)
        reads = by_head, new, new, pools, _WHOLE, _WHOLE, _WHOLE, numbers, tables
        writes = PartitionSpec(rows, heads), pools
        return jax.shard_map(local, mesh=mesh, in_specs=reads, out_specs=writes, check_vma=False)(*operands)

    return run


def _weighted(
    out: Float[Array, "rows heads dim"],
    log_total: Float[Array, "rows heads"],
    sink_logits: Float[Array, " heads"] | None,
) -> Float[Array, "rows heads dim"]:
    """This device's term of the whole output."""
    whole = jax.nn.logsumexp(jax.lax.all_gather(log_total, DATA), 0)
    if sink_logits is not None:
        whole = jnp.logaddexp(whole, sink_logits[None])
    return out * jnp.where(log_total == -jnp.inf, 0, jnp.exp(log_total - whole))[..., None]
