"""A LoRA training step beside PEFT's on torch, with gradient checkpointing and the same threads.

python scripts/bench/training_speed.py HuggingFaceTB/SmolLM2-360M-Instruct --type Q4_0

Both adapt the blocks' seven projections and step with AdamW. torch has the weights in f32. Each side runs in
a process of its own, whose peak memory includes loading and compiling. Needs optax, torch and peft.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

Step = Callable[[], float]
_RATE = 1e-4


def jaxir_step(given: argparse.Namespace, tokens: np.ndarray) -> Step:
    import jax
    import optax

    import jaxir

    model = jaxir.load(f"{given.model}:{given.type}", ctx=given.tokens).model
    adapter, optimiser = jaxir.init_adapter(model, jax.random.key(0), given.rank), optax.adamw(_RATE)
    carry, targets = (adapter, optimiser.init(adapter)), np.append(tokens[:, 1:], [[-1]], 1)

    def loss(adapter: Any, model: jaxir.Model) -> jax.Array:
        return -jaxir.apply(model, tokens, adapter=adapter, targets=targets).sum() / (tokens.size - 1)

    @jax.jit
    def update(model: jaxir.Model, adapter: Any, moments: optax.OptState) -> tuple[jax.Array, Any]:
        value, slopes = jax.value_and_grad(loss)(adapter, model)
        changes, moments = optimiser.update(slopes, moments, adapter)
        return value, (optax.apply_updates(adapter, changes), moments)

    def step() -> float:
        nonlocal carry
        value, carry = jax.block_until_ready(update(model, *carry))
        return float(value)

    return step


def torch_step(given: argparse.Namespace, tokens: np.ndarray) -> Step:
    import peft
    import torch
    import transformers

    torch.set_num_threads(given.threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=given.rank, lora_alpha=given.rank, target_modules="all-linear")
    model, ids = peft.get_peft_model(model, config).train(), torch.tensor(tokens)
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], _RATE)

    def step() -> float:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


SIDES = {"jaxir": jaxir_step, "torch": torch_step}


def measure(side: str, given: argparse.Namespace) -> tuple[float, float]:
    """The median seconds of a step after the first, and the peak memory in MiB."""
    step = SIDES[side](given, np.random.default_rng(0).integers(1000, size=(1, given.tokens)))
    losses, seconds, start = [step()], [], time.process_time()
    for _ in range(given.steps):
        before = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - before)
    busy = (time.process_time() - start) / given.steps
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
    print(
        f"{side}: {statistics.median(seconds):.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f}, "
        f"{busy:.2f} s of CPU), {peak:,.0f} MiB, loss {losses[0]:.3f} to {losses[-1]:.3f}",
        flush=True,
    )
    return statistics.median(seconds), peak


def prepare(given: argparse.Namespace) -> int:
    """Converts the model if that has not been done, and gives the kernels' threads."""
    import jaxir
    from jaxir import host

    jaxir.load(f"{given.model}:{given.type}", ctx=given.tokens)
    return host.thread_count()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="A hub name.")
    parser.add_argument("--type", default="Q4_0")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--only", choices=SIDES)
    given = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        given.threads = fresh.submit(prepare, given).result()
        results = [
            fresh.submit(measure, side, given).result() for side in SIDES if given.only in (None, side)
        ]
    if not given.only:
        (seconds, peak), (their_seconds, their_peak) = results
        print(f"{their_seconds / seconds:.2f} times as fast, in {peak / their_peak:.2f} of the memory")


if __name__ == "__main__":
    main()
