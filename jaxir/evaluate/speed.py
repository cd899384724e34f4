"""Times prefill and decode through the public API, on random ids, as `llama-bench` does."""

import time
from collections.abc import Callable

import numpy as np

from jaxir.api.llm import LLM


def prefill_rate(llm: LLM, tokens: int) -> float:
    """Prompt tokens a second, up to and including the first new token."""
    prompt = _random_ids(llm, tokens)
    return tokens / _seconds(lambda: llm.generate(prompt, max_tokens=1))


def decode_rate(llm: LLM, tokens: int, batch: int = 1) -> float:
    """New tokens a second, over `batch` sequences that start from one token each."""
    prompts = [[token] for token in _random_ids(llm, batch)]
    tokens = min(tokens, llm.ctx - 1)
    return batch * tokens / _seconds(lambda: llm.generate_batch(prompts, max_tokens=tokens, ignore_eos=True))


def _random_ids(llm: LLM, count: int) -> list[int]:
    return np.random.default_rng().integers(llm.model.plan.vocab, size=count).tolist()


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
