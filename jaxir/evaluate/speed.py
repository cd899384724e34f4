"""Times prefill and decode through the public API, on random ids, as `llama-bench` does."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from jaxir import host
from jaxir.api.llm import LLM
from jaxir.engine.memory import free_memory
from jaxir.trace.model import Model

PROBE_BYTES = 2**31  # far more than any processor's cache
_PASSES = 8


def prefill_rate(llm: LLM, tokens: int) -> float:
    """Prompt tokens a second, up to and including the first new token."""
    prompt = _random_ids(llm, tokens)
    return tokens / seconds(lambda: llm.generate(prompt, max_tokens=1))


def decode_rate(llm: LLM, tokens: int, batch: int = 1) -> float:
    """New tokens a second, over `batch` sequences that start from one token each."""
    prompts = [[token] for token in _random_ids(llm, batch)]
    tokens = min(tokens, llm.ctx - 1)
    return batch * tokens / seconds(lambda: llm.generate_batch(prompts, max_tokens=tokens, ignore_eos=True))


def bytes_per_step(model: Model) -> int:
    """The weights that a dense model's decode step reads, over all devices: all but tables of rows."""
    plan = model.plan
    steps = [*(step for step, _ in plan.steps()), *plan.head]
    names = {
        place.name
        for step in steps
        for each in (step, *step.siblings)
        for place in each.places.values()
        if each.node.op not in ("embedding", "pos_embedding")
    }
    read = [weights for name, weights in (model.matrices | model.arrays).items() if name in names]
    return sum(shard.data.nbytes for leaf in jax.tree.leaves(read) for shard in leaf.addressable_shards)


def memory_bandwidth(model: Model) -> float:
    """The most bytes a second that the model's devices are seen to read."""
    devices = jax.tree.leaves(model)[0].devices()
    device, size = min(devices, key=str), min(PROBE_BYTES, free_memory(model.backend.mesh)[0] // 2)
    if device.platform == "cpu":
        return host_bandwidth(host.thread_count(), size)
    return len(devices) * device_bandwidth(device, size)


def host_bandwidth(threads: int, size: int) -> float:
    with host_probe(threads, size) as read:
        return size / min(seconds(read) for _ in range(_PASSES))


@contextmanager
def host_probe(threads: int, size: int) -> Iterator[Callable[[], object]]:
    """A function that reads so many bytes of memory."""
    shares = np.ones((threads, size // 8 // threads), np.uint64)
    with ThreadPoolExecutor(threads) as pool:  # np.max is vectorised, and frees the interpreter's lock
        yield lambda: list(pool.map(np.max, shares))


def device_bandwidth(device: jax.Device, size: int) -> float:
    """Passes are queued together, so that the time to launch one is hidden."""
    array, read = jnp.ones(size // 4, jnp.float32, device=device), jax.jit(jnp.max)

    def passes() -> None:
        jax.block_until_ready([read(array) for _ in range(_PASSES)])

    return _PASSES * array.nbytes / min(seconds(passes) for _ in range(3))


def _random_ids(llm: LLM, count: int) -> list[int]:
    return np.random.default_rng().integers(llm.model.plan.vocab, size=count).tolist()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
