"""Sizes the cache pool, and refuses a model that would not fit."""

from typing import NamedTuple

import jax

from jaxir import host
from jaxir.engine.runner import BATCH_BUCKETS
from jaxir.errors import JaxirError
from jaxir.host import describe_bytes
from jaxir.ops.cache import PAGE
from jaxir.trace.plan import Plan
from jaxir.trace.state import page_bytes, recurrent_bytes, table_width

DEFAULT_CACHE_BYTES = 512 * 2**20
DEFAULT_RECURRENT_CTX = 2**17  # such a model has no pool to bound it, but every call passes on its ids


class PoolSize(NamedTuple):
    ctx: int
    """The effective context: the longest sequence that the model, `ctx` and the pool all allow."""
    pages: int
    nbytes: int


def size_pool(plan: Plan, kv_format: str, ctx: int | None, cache_bytes: int | None) -> PoolSize:
    """A context that is asked for is met or refused. Otherwise the pool's size may shorten it."""
    wanted = min(plan.ctx, ctx or plan.ctx)
    if not (per_page := page_bytes(plan, kv_format)):
        return PoolSize(wanted if ctx else min(wanted, DEFAULT_RECURRENT_CTX), 0, 0)
    least = table_width(plan, wanted if ctx else 1)
    pages = max(DEFAULT_CACHE_BYTES // per_page, least) if cache_bytes is None else cache_bytes // per_page
    if pages < least:
        raise JaxirError(
            f"cache_bytes={cache_bytes:,} is too small: a context of {wanted if ctx else PAGE:,} tokens "
            f"needs {least * per_page:,}"
        )
    pages = min(pages, BATCH_BUCKETS[-1] * table_width(plan, wanted))
    return PoolSize(min(wanted, pages // table_width(plan, 1) * PAGE), pages, pages * per_page)


def check_memory(plan: Plan, weight_bytes: int, pool: PoolSize) -> None:
    """Call it before anything is allocated."""
    device = jax.local_devices()[0]
    stats = device.memory_stats() or {}
    on_host = device.platform == "cpu" or "bytes_limit" not in stats
    free = host.free_memory() if on_host else stats["bytes_limit"] - stats["bytes_in_use"]
    state_bytes = pool.nbytes + recurrent_bytes(plan)
    if weight_bytes + state_bytes > free:
        advice = "a more quantised file" if weight_bytes > free else "a smaller ctx or cache_bytes"
        raise JaxirError(
            f"the model is too large for memory: its weights take {describe_bytes(weight_bytes)} and its "
            f"cache {describe_bytes(state_bytes)}, but {'this machine' if on_host else device} has "
            f"{describe_bytes(free)} free. Use {advice}"
        )
