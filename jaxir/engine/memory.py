"""Memory admission: sizes the cache, and says before anything is allocated whether a model fits."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
from jax.sharding import Mesh

from jaxir import host
from jaxir.engine import peers
from jaxir.engine.batch import ACCELERATOR_CAPACITY, CPU_CAPACITY, Capacity
from jaxir.engine.cache.layout import peak_pages
from jaxir.engine.cache.manager import CacheSize
from jaxir.errors import JaxirError, JaxirWarning
from jaxir.host import describe_bytes
from jaxir.ops.cache import PAGE
from jaxir.ops.mesh import data_shares, padded_count
from jaxir.trace.plan import Plan
from jaxir.trace.state import bytes_of

USABLE_CTX = 2**15  # for which the default takes more than half of the spare memory
DEFAULT_RECURRENT_CTX = 2**17  # such a model has no pool to bound it, but each slot has room for its ids
CPU_CACHE_BYTES = 2**31  # the default there, unless the context needs more
_HEADROOM = {True: 2**30, False: 2**32}  # for compiling and activations, by whether it is a CPU
_STATES_PER_SEQUENCE = 3  # its slot, its checkpoint, and one in the prefix cache
_CACHED_CHECKPOINTS = _CACHED_CONTEXTS = 32
_CACHED_TOKENS = 2**16
ENOUGH_STATES = _STATES_PER_SEQUENCE * _CACHED_CHECKPOINTS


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
    states: int = ENOUGH_STATES
    """How many recurrent states there is room for."""


class DeniedError(JaxirError):
    """A model, or the cache that was asked for, does not fit in memory."""

    admission: Admission


class Footprint(NamedTuple):
    """What one model takes, in bytes on each device."""

    plan: Plan
    weights: int
    page: Mapping[str, int]
    """Of each pool, on the device that has it. The data axis shares out the pages."""
    state: int
    whole_page: Mapping[str, int]
    """A page over all the devices that share its heads, as `cache_bytes` counts it."""
    staging: int
    """The most that the host holds at once on its way to a device."""


class Sizes(NamedTuple):
    admission: Admission
    capacity: Capacity
    caches: list[CacheSize]
    """For each model."""


class _Pools:
    """Pools hold one sequence of `ctx` tokens, and `extra` more pages for each group of layers."""

    def __init__(
        self, models: Sequence[Footprint], ctx: int | None, cache_bytes: int | None, mesh: Mesh | None
    ) -> None:
        """Memory aside: a context that is asked for is met or refused. Otherwise the pool may shorten it."""
        self.models, self.on_cpu = models, _devices(mesh)[0].platform == "cpu"
        self.shares = data_shares(mesh)
        self.capacity = CPU_CAPACITY if self.on_cpu else ACCELERATOR_CAPACITY
        own, paged = models[0].plan.ctx, any(each.page for each in models)
        self.ctx, self.extra = min(own, ctx or (own if paged else DEFAULT_RECURRENT_CTX)), 0
        if cache_bytes is not None:
            least = self.ctx if ctx else 1
            if (needed := self.bytes(least, whole=True)) > cache_bytes:
                raise JaxirError(
                    f"cache_bytes={cache_bytes:,} is too small: a context of {max(least, PAGE):,} tokens "
                    f"needs {needed:,}"
                )
            self.ctx = self.longest(cache_bytes, whole=True)
            self.extra = self.most_extra(cache_bytes, whole=True)

    def pages(self, model: Footprint, ctx: int, extra: int) -> dict[str, int]:
        """Never more than all slots could fill."""
        peaks = peak_pages(model.plan, min(ctx, model.plan.ctx), self.capacity.rows)
        groups = [group.pool for group in model.plan.page_groups]
        return {
            pool: min(n + extra * groups.count(pool), n * self.capacity.sequences)
            for pool, n in peaks.items()
        }

    def divisible(self, model: Footprint, ctx: int, extra: int) -> dict[str, int]:
        """The same, and the few more that give each device on the data axis as many."""
        return {
            pool: padded_count(count, self.shares) for pool, count in self.pages(model, ctx, extra).items()
        }

    def bytes(self, ctx: int, extra: int = 0, whole: bool = False) -> int:
        if whole:
            return sum(bytes_of(self.pages(m, ctx, extra), m.whole_page) for m in self.models)
        return sum(bytes_of(self.divisible(m, ctx, extra), m.page) for m in self.models) // self.shares

    def longest(self, room: int, whole: bool = False) -> int:
        pages = _most(-(-self.ctx // PAGE), lambda pages: self.bytes(pages * PAGE, whole=whole), room)
        return min(pages * PAGE, self.ctx)

    def most_extra(self, room: int, whole: bool = False) -> int:
        return _most(2**26, lambda extra: self.bytes(self.ctx, extra, whole), room)

    def fill(self, room: int, most_room: int, keep_ctx: bool) -> None:
        """The defaults. They are rounded, so that a start with other free memory has the same programs."""
        if not keep_ctx and (longest := self.longest(room)) < self.ctx:
            usable = min(USABLE_CTX, self.ctx)
            self.ctx = max(
                _rounded(longest), usable if self.bytes(usable) <= most_room else min(PAGE, usable)
            )
        if self.bytes(self.ctx, wanted := self.most_extra(CPU_CACHE_BYTES if self.on_cpu else 2**62)) <= room:
            self.extra = wanted
        else:
            self.extra = _rounded(self.most_extra(room), 2 if self.on_cpu else 4)


def admit(
    models: Sequence[Footprint], ctx: int | None, cache_bytes: int | None, mesh: Mesh | None = None
) -> Sizes:
    """The first model sets the context.

    What the caller asked for is met, or `DeniedError` is raised. What is left to the defaults gives way.
    """
    weights, state = sum(each.weights for each in models), sum(each.state for each in models)
    pools, configured = _Pools(models, ctx, cache_bytes, mesh), ctx or models[0].plan.ctx
    (free, where), wanted = free_memory(mesh), pools.ctx
    least = pools.bytes(pools.ctx if ctx or cache_bytes else 1, pools.extra)

    if (needed := weights + least + state) > free:
        fitting = pools.longest(free - weights - state) if least else 0
        advice = (
            f"a smaller ctx or cache_bytes: {fitting:,} tokens fit" if fitting else "a more quantised file"
        )
        raise _denied(
            Admission("denied", configured, fitting, needed, free, 0),
            f"its weights take {describe_bytes(weights)} and its cache {describe_bytes(needed - weights)}, "
            f"but {where} has {describe_bytes(free)} free. Use {advice}",
        )
    if (staging := max(each.staging for each in models)) > (on_host := peers.least(mesh, host.free_memory())):
        raise _denied(
            Admission("denied", configured, 0, staging, on_host, 0),
            f"loading it takes {describe_bytes(staging)} of host memory, but this machine has "
            f"{describe_bytes(on_host)} free. Use a more quantised file",
        )

    spare = free - needed
    most = max(spare - max(_HEADROOM[pools.on_cpu], spare // 10), spare // 2)
    share, states = spare // 2 if pools.on_cpu else most, ENOUGH_STATES
    if state:
        states = min(
            1 + share // (2 if least else 1) // state, _STATES_PER_SEQUENCE * pools.capacity.sequences
        )
        if weights + pools.bytes(pools.ctx, pools.extra) + ENOUGH_STATES * state <= free:
            states = max(_rounded(states), ENOUGH_STATES)
    if cache_bytes is None:
        taken = (states - 1) * state
        pools.fill(least + max(share - taken, 0), least + most - taken, keep_ctx=ctx is not None)
    if pools.ctx < wanted or states < ENOUGH_STATES:
        limit = f"a context of {pools.ctx:,} tokens" + (f" and {states} recurrent states" if state else "")
        message = f"{where} has {describe_bytes(free)} free, which leaves room for {limit}"
        warnings.warn(message, JaxirWarning, stacklevel=3)

    needed = weights + pools.bytes(pools.ctx, pools.extra) + states * state
    fits = pools.ctx == configured and states >= ENOUGH_STATES
    sequences = max(states // _STATES_PER_SEQUENCE, 1) if state else pools.capacity.sequences
    caches = []
    for each in models:
        pages = pools.divisible(each, pools.ctx, pools.extra)
        cached = _cached_pages(each, pools.ctx) if pools.on_cpu and cache_bytes is None else pages
        caches.append(
            CacheSize(
                min(pools.ctx, each.plan.ctx),
                pages,
                cached,
                min(sequences, _CACHED_CHECKPOINTS),
                pools.shares,
            )
        )
    admission = Admission("fit" if fits else "capped", configured, pools.ctx, needed, free, states)
    return Sizes(admission, pools.capacity._replace(sequences=sequences), caches)


def _cached_pages(model: Footprint, ctx: int) -> dict[str, int]:
    """What the prefix cache keeps by default on a CPU, where each page that it adds takes memory."""
    tokens, groups = min(_CACHED_CONTEXTS * ctx, _CACHED_TOKENS), [g.pool for g in model.plan.page_groups]
    return {
        pool: min(CPU_CACHE_BYTES // size, tokens // PAGE * groups.count(pool))
        for pool, size in model.page.items()
    }


def has_room(
    models: Sequence[Footprint], ctx: int | None, cache_bytes: int | None, mesh: Mesh | None
) -> bool:
    """Whether they would have a usable context, and leave a third of the free memory."""
    pools = _Pools(models, ctx, cache_bytes, mesh)
    cache = pools.bytes(pools.ctx if ctx or cache_bytes else min(pools.ctx, USABLE_CTX), pools.extra)
    needed = cache + sum(each.weights + ENOUGH_STATES * each.state for each in models)
    free, on_host = free_memory(mesh)[0], peers.least(mesh, host.free_memory())
    return needed <= free * 2 // 3 and sum(each.staging for each in models) <= on_host


def free_memory(mesh: Mesh | None) -> tuple[int, str]:
    """The bytes that the fullest device can still give, and what to call it."""
    own, name = _free_on(_devices(mesh))
    free = peers.least(mesh, own)
    return free, name if free == own else "a device of another process"


def _free_on(devices: list[jax.Device]) -> tuple[int, str]:
    stats = [device.memory_stats() or {} for device in devices]
    if all("bytes_limit" in each for each in stats) and devices[0].platform != "cpu":
        return min(
            (each["bytes_limit"] - each["bytes_in_use"], str(device))
            for device, each in zip(devices, stats, strict=True)
        )
    where = "this machine" if len(devices) == 1 else f"each of this machine's {len(devices)} devices"
    return host.free_memory() // len(devices), where


def _devices(mesh: Mesh | None) -> list[jax.Device]:
    return mesh.local_devices if mesh else jax.local_devices()[:1]


def _most(limit: int, cost: Callable[[int], int], room: int) -> int:
    """The greatest count up to `limit` whose cost fits, or 0."""
    return bisect_right(range(1, limit + 1), room, key=cost)


def _rounded(count: int, bits: int = 2) -> int:
    """Down, to so many leading bits."""
    dropped = max(count.bit_length() - bits, 0)
    return count >> dropped << dropped


def _denied(admission: Admission, reason: str) -> DeniedError:
    error = DeniedError(f"the model is too large for memory: {reason}")
    error.admission = admission
    return error
