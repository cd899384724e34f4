"""Decoding with an adapter of its own for each request, beside decoding with none.

python scripts/bench/adapter_speed.py HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0

The adapters are on all of the blocks' projections, unless --targets names some. Short runs alternate.
"""

import argparse
import time

import jax
import numpy as np

import jaxir


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--targets", nargs="+")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    base, rng = jaxir.load(given.model, ctx=1024), np.random.default_rng(0)
    blank = jaxir.init_adapter(base.model, jax.random.key(0), given.rank, given.targets)
    adapters = {
        str(number): jax.tree.map(lambda a: 0.01 * rng.standard_normal(a.shape, np.float32), blank)
        for number in range(given.batch)
    }
    adapted = jaxir.load(given.model, ctx=1024, adapters=adapters)

    def seconds(llm: jaxir.LLM) -> tuple[float, float]:
        prompts, names = [[token] for token in range(given.batch)], llm.adapters or None
        start, busy = time.perf_counter(), time.process_time()
        llm.generate_batch(prompts, max_tokens=given.tokens, ignore_eos=True, adapter=names)
        return time.perf_counter() - start, time.process_time() - busy

    times = np.array([(seconds(base), seconds(adapted)) for _ in range(1 + given.rounds)])[1:]
    without, with_them = given.batch * given.tokens / np.median(times[..., 0], 0)
    share, by_cpu = np.median(times[:, 0] / times[:, 1], 0)
    print(f"{with_them:.0f} tokens/s against {without:.0f}: {share:.2f}, and {by_cpu:.2f} by CPU time")


if __name__ == "__main__":
    main()
