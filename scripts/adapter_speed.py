"""Decoding with an adapter of its own for each sequence, beside decoding with none.

python scripts/adapter_speed.py HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0

The adapters are on all of the blocks' projections, unless --targets names some. Short runs alternate.
"""

import argparse
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import jaxir
from jaxir.trace.adapter import with_bank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--targets", nargs="+")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    base, key, rows = jaxir.load(given.model).model, jax.random.key(0), jnp.arange(given.batch)
    adapter = jax.tree.map(lambda a: a + 1e-3, jaxir.init_adapter(base, key, given.rank, given.targets))
    adapted = with_bank(base, [adapter] * given.batch)

    def seconds(model: jaxir.Model) -> tuple[float, float]:
        state = replace(jaxir.init_state(model, given.batch, given.tokens), adapter=rows + 0)
        start, busy = time.perf_counter(), time.process_time()
        jax.block_until_ready(jaxir.decode(model, state, rows, key, given.tokens))
        return time.perf_counter() - start, time.process_time() - busy

    times = np.array([(seconds(base), seconds(adapted)) for _ in range(1 + given.rounds)])[1:]
    without, with_them = given.batch * given.tokens / np.median(times[..., 0], 0)
    share, by_cpu = np.median(times[:, 0] / times[:, 1], 0)
    print(f"{with_them:.0f} tokens/s against {without:.0f}: {share:.2f}, and {by_cpu:.2f} by CPU time")


if __name__ == "__main__":
    main()
