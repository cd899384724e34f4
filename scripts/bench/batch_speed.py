"""Measure five-shot scoring beside the harness's hf back end, and what a job costs by its size and order.

python scripts/bench/batch_speed.py FOLDER Q8_0.gguf

FOLDER is the model in Hugging Face's form, or its hub name. Run it from the checkout, on an otherwise idle
machine, after `make references`. Its task and its tiny model come from the tests.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

sys.path.append(str(Path(__file__).parents[2]))

from tests.support import models, tasks

_WARM_UP = 4 * 2  # requests, of two further questions
_DOCUMENTS, _DOCUMENT_TOKENS = 20, 1_024
_CACHE_BYTES = 2**21  # for 8 of the documents


def back_ends(source: str, files: list[str]) -> Iterator[tuple[str, Any]]:
    from lm_eval.models.huggingface import HFLM

    from jaxir.evaluate.harness import JaxirLM

    for size in (1, 8):
        yield f"hf, f32, batches of {size}", HFLM(source, dtype="float32", device="cpu", batch_size=size)
    yield "jaxir, exact", JaxirLM(source, precision="exact")
    for file in files:
        yield f"jaxir, {Path(file).name}", JaxirLM(file)


def five_shot(source: str, files: list[str], count: int, folder: Path) -> None:
    """Each question has its own examples, as the harness draws them, so questions share no prefix."""
    from jaxir.evaluate.harness.tasks import find_tasks

    found = find_tasks([str(tasks.write_task(folder, "choice", count + 2, num_fewshot=5))])
    (task,) = found.manager.load(found.names)["tasks"].values()
    task.set_fewshot_seed(0)
    task.build_all_requests()
    best, expected = float("inf"), None
    for name, model in back_ends(source, files):
        model.loglikelihood(task.instances[:_WARM_UP], disable_tqdm=True)
        start = time.perf_counter()
        results = model.loglikelihood(task.instances[_WARM_UP:], disable_tqdm=True)
        seconds, scores = time.perf_counter() - start, np.array(results)[:, 0]
        if name.startswith("hf"):
            best, expected = min(best, seconds), scores
        print(
            f"{name}: {count / seconds:.2f} questions/s, {best / seconds:.1f} times the best hf so far, "
            f"scores within {np.abs(scores - expected).max():.1e}"
        )
    print(f"a context has about {len(model.tok_encode(task.instances[0].args[0]))} tokens")


def job_cost(rows: list[dict[str, Any]], folder: Path, *options: str) -> tuple[float, int]:
    """The CPU seconds and the peak bytes of the whole command, from one row group of Parquet to Parquet."""
    pq.write_table(pa.Table.from_pylist(rows), folder / "in.parquet")
    job = ["batch", "in.parquet", "-o", "out.parquet", "--overwrite", "--gold", "answer", "--max-tokens", "4"]
    process = subprocess.Popen(
        [sys.executable, "-m", "jaxir", *job, *options],
        cwd=folder,
        env=os.environ | {"JAXIR_CACHE": str(folder)},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, "the job failed"
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def question(rng: random.Random) -> dict[str, Any]:
    a, b = rng.randrange(1_000), rng.randrange(1_000)
    return {"question": f"{a} + {b}", "answer": a + b}


def growth(counts: list[int], folder: Path) -> None:
    """On a model so small that the job's own costs show. The first run compiles."""
    model, rng = models.write_llama(folder / "tiny.gguf"), random.Random(0)
    for label, count in [("cold", 1_000), *(("warm", count) for count in counts)]:
        rows = [question(rng) for _ in range(count)]
        seconds, peak = job_cost(rows, folder, "-m", str(model), "--prompt", "{{ question }} = ")
        print(f"{count:,} rows, {label}: {seconds:.1f} CPU s, {peak / 1e6:.0f} MB at peak", flush=True)


def order(count: int, rounds: int, folder: Path) -> None:
    """Rows over long documents, of which the cache holds only a few. The first run compiles."""
    rng, metadata = random.Random(0), {"llama.context_length": np.uint32(2 * _DOCUMENT_TOKENS)}
    model = models.write_llama(folder / "long.gguf", metadata=metadata)
    documents = ["".join(rng.choices(ascii_lowercase, k=_DOCUMENT_TOKENS)) for _ in range(_DOCUMENTS)]
    rows = [{"document": documents[n * _DOCUMENTS // count]} | question(rng) for n in range(count)]
    prompt = "{{ document }} {{ question }} = "
    options = ["-m", str(model), "--cache-bytes", str(_CACHE_BYTES), "--prompt", prompt]
    job_cost(rows, folder, *options)
    for _ in range(rounds):
        first, second = (job_cost(each, folder, *options)[0] for each in (rows, rng.sample(rows, count)))
        print(f"{count:,} rows: {first:.1f} CPU s sorted, {second:.1f} shuffled, {second / first:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", nargs="?", help="a Hugging Face folder or hub name; without it, only jobs")
    parser.add_argument("files", nargs="*", help="GGUF files of the same model")
    parser.add_argument("--questions", type=int, default=8, help="how many to time")
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 100_000], help="sizes of job")
    parser.add_argument("--shuffled", type=int, default=2_000, help="rows to run in two orders; 0 for none")
    parser.add_argument("--rounds", type=int, default=3, help="of the two orders")
    given = parser.parse_args()
    os.environ.update(tasks.OFFLINE)
    with tempfile.TemporaryDirectory() as folder:
        if given.rows:  # first, as a child's peak memory starts from its parent's
            growth(given.rows, Path(folder))
        if given.shuffled:
            order(given.shuffled, given.rounds, Path(folder))
        if given.source and given.questions:
            five_shot(given.source, given.files, given.questions, Path(folder))


if __name__ == "__main__":
    main()
