"""Memory admission: sizes the cache, and says before anything is allocated whether a model fits."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
from jax.sharding import Mesh

from jaxir import host
from jaxir.engine.runner import MAX_LANES, STATES_PER_LANE
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.host import describe_bytes
from jaxir.ops.cache import PAGE
from jaxir.trace.plan import Plan
from jaxir.trace.state import table_width

DEFAULT_CACHE_BYTES = 512 * 2**20
DEFAULT_RECURRENT_CTX = 2**17  # such a model has no pool to bound it, but every call passes on its ids
MOST_STATES = STATES_PER_LANE * MAX_LANES


@dataclass(frozen=True)
class Admission:
    """What `load` found before it allocated anything. Bytes are those of one device."""

    verdict: Literal["fit", "capped", "denied"]
    configured_ctx: int
    """The `ctx` that was asked for, or else the model's own."""
    effective_ctx: int
    """The longest sequence that the model, the cache and memory allow. If denied: the `ctx` that fits."""
    needed_bytes: int
    free_bytes: int
    states: int = MOST_STATES
    """How many recurrent states there is room for."""


class DeniedError(JaxirError):
    """A model, or the cache that was asked for, does not fit in memory."""

    admission: Admission


class Footprint(NamedTuple):
    """What one model takes, in bytes on each device."""

    plan: Plan
    weights: int
    page: int
    state: int
    whole_page: int
    """A page over all the devices that share its heads, as `cache_bytes` counts it."""
    staging: int
    """The most that the host holds at once on its way to a device."""


class PoolSize(NamedTuple):
    ctx: int
    pages: int


def size_pool(plans: Sequence[Plan], per_page: int, ctx: int | None, cache_bytes: int | None) -> PoolSize:
    """Memory aside: a context that is asked for is met or refused. Otherwise the pool may shorten it."""
    wanted = min(plans[0].ctx, ctx or plans[0].ctx)
    if not per_page:
        return PoolSize(wanted if ctx else min(wanted, DEFAULT_RECURRENT_CTX), 0)
    least = _pages_for(plans, wanted if ctx else 1)
    pages = max(DEFAULT_CACHE_BYTES // per_page, least) if cache_bytes is None else cache_bytes // per_page
    if pages < least:
        raise JaxirError(
            f"cache_bytes={cache_bytes:,} is too small: a context of {wanted if ctx else PAGE:,} tokens "
            f"needs {least * per_page:,}"
        )
    pages = min(pages, MAX_LANES * _pages_for(plans, wanted))
    return PoolSize(min(wanted, _ctx_in(plans, pages)), pages)


def admit(
    models: Sequence[Footprint], ctx: int | None, cache_bytes: int | None, mesh: Mesh | None = None
) -> tuple[Admission, int]:
    """The verdict, and the pages that each model gets. The first model sets the context.

    What the caller asked for is met, or `DeniedError` is raised. What is left to the defaults gives way.
    """
    plans = [each.plan for each in models]
    weights, page, state, whole_page, _ = map(sum, zip(*(each[1:] for each in models), strict=True))
    pool, configured = size_pool(plans, whole_page, ctx, cache_bytes), ctx or plans[0].ctx
    free, where = free_memory(mesh)
    least = pool.pages if cache_bytes else min(pool.pages, _pages_for(plans, pool.ctx if ctx else 1))

    needed = weights + least * page + state
    if needed > free:
        room = free - weights - state
        fitting = min(pool.ctx, _ctx_in(plans, room // page)) if page and room > 0 else 0
        advice = (
            f"a smaller ctx or cache_bytes: {fitting:,} tokens fit" if fitting else "a more quantised file"
        )
        raise _denied(
            Admission("denied", configured, fitting, needed, free, 0),
            f"its weights take {describe_bytes(weights)} and its cache {describe_bytes(needed - weights)}, "
            f"but {where} has {describe_bytes(free)} free. Use {advice}",
        )
    if (staging := max(each.staging for each in models)) > (on_host := host.free_memory()):
        raise _denied(
            Admission("denied", configured, 0, staging, on_host, 0),
            f"loading it takes {describe_bytes(staging)} of host memory, but this machine has "
            f"{describe_bytes(on_host)} free. Use a more quantised file",
        )

    pages, states = pool.pages, MOST_STATES
    if weights + pages * page + states * state > free:
        # Half of what is spare stays free, for compiling and for activations.
        share = (free - needed) // 2 // ((pages > least) + bool(state))
        pages = min(pages, least + share // page) if page else 0
        states = min(states, 1 + share // state) if state else states
    effective = min(pool.ctx, _ctx_in(plans, pages)) if page else pool.ctx
    if effective < pool.ctx or states < MOST_STATES:
        limit = f"a context of {effective:,} tokens" + (f" and {states} recurrent states" if state else "")
        warnings.warn(
            f"{where} has {describe_bytes(free)} free, which leaves room for {limit}",
            JaxirWarning,
            stacklevel=3,
        )
    verdict: Literal["fit", "capped"] = (
        "fit" if (effective, states) == (configured, MOST_STATES) else "capped"
    )
    return Admission(
        verdict, configured, effective, weights + pages * page + states * state, free, states
    ), pages


def has_room(
    models: Sequence[Footprint], ctx: int | None, cache_bytes: int | None, mesh: Mesh | None
) -> bool:
    """Whether they would be admitted with nothing cut, and leave a third of the free memory."""
    weights, page, state, whole_page, staging = map(sum, zip(*(each[1:] for each in models), strict=True))
    pages = size_pool([each.plan for each in models], whole_page, ctx, cache_bytes).pages
    needed = weights + pages * page + MOST_STATES * state
    return needed <= free_memory(mesh)[0] * 2 // 3 and staging <= host.free_memory()


def free_memory(mesh: Mesh | None) -> tuple[int, str]:
    """The bytes that the fullest device can still give, and what to call it."""
    devices = list(mesh.devices.flat) if mesh else jax.local_devices()[:1]
    stats = [device.memory_stats() or {} for device in devices]
    if all("bytes_limit" in each for each in stats) and devices[0].platform != "cpu":
        return min(
            (each["bytes_limit"] - each["bytes_in_use"], str(device))
            for device, each in zip(devices, stats, strict=True)
        )
    where = "this machine" if len(devices) == 1 else f"each of this machine's {len(devices)} devices"
    return host.free_memory() // len(devices), where


def _pages_for(plans: Sequence[Plan], ctx: int) -> int:
    return max(table_width(plan, ctx) for plan in plans)


def _ctx_in(plans: Sequence[Plan], pages: int) -> int:
    return pages // _pages_for(plans, 1) * PAGE


def _denied(admission: Admission, reason: str) -> DeniedError:
    error = DeniedError(f"the model is too large for memory: {reason}")
    error.admission = admission
    return error
