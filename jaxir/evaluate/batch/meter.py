"""A job's progress bar."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from jaxir.evaluate.batch.rows import Json
from jaxir.progress import track


def metered(answers: Iterable[tuple[int, Json]], rows: int, done: int) -> Iterator[tuple[int, Json]]:
    """The numbered answers, shown with their tokens a second. `done` of the job's rows need none."""
    counts, start = Counter[str](), time.perf_counter()

    def counted() -> Iterator[tuple[int, Json]]:
        for number, answer in answers:
            counts.update(_counts(answer))
            yield number, answer

    def status() -> str:
        rates = {name: counts[name] / (time.perf_counter() - start) for name in ("read", "written")}
        text = f"{rates['read']:,.0f} tokens/s in" + f", {rates['written']:,.0f} out" * bool(
            counts["written"]
        )
        return text + f", {counts['failed']:,} failed" * bool(counts["failed"])

    return iter(track(counted(), "Resuming" if done else "Running", rows - done, status))


def _counts(answer: Json) -> dict[str, int]:
    """A prompt counts once, however many choices or draws follow it. Tokens that are scored are read."""
    if answer.get("error"):
        return {"failed": 1}
    usage = answer if "prompt_tokens" in answer else answer["response"]["body"]["usage"]
    prompt, rest = max(_listed(usage["prompt_tokens"])), sum(_listed(usage["completion_tokens"]))
    return {"read": prompt + rest} if "is_greedy" in answer else {"read": prompt, "written": rest}


def _listed(value: Any) -> list[int]:
    return value if isinstance(value, list) else [value]
